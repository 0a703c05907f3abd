"""Deciding whether a patch resolves a task. Start from `grade.py`."""
