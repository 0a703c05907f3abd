"""A model that judges whole runs and other long answers, after LongRM (arXiv 2510.06915). Start at `judge.py`."""
