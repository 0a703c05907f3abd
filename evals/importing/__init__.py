"""Logged runs of any supported agent, read into one record and written out again. Start at `sources.py`."""
