"""Establishing by experiments in forks that a patch fixes something and breaks nothing. Start from `verdict.py`."""
