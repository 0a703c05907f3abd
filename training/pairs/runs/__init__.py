"""Pairs mined from logged runs. `mine.py` is the whole pipeline."""
