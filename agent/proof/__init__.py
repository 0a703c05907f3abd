"""Proving a fix by running one command without it and with it. Start from `prove.py`."""
