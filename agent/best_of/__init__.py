"""Best-of-N: several attempts at one issue, and the choice among them. Start from `attempts.py`."""
