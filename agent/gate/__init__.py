"""The evidence gate. Start from `gate.py`; `docs/evidence.md` states the rules."""
