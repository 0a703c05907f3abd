"""Contrastive pairs from logged runs. `mine.py` is the whole pipeline, and `filters.py` the cascade."""
