"""The evidence gate. Start from `gate.py`; `docs/reference/evidence.md` states the rules."""
