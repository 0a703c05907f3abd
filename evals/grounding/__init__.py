"""How well a run's citations support its fix. Start at `score.py`."""
