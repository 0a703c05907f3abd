"""The nightly job. Start at `night.py`; the rule for promotion is in `gate.py`."""
