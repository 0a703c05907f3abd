"""Tasks, grading, and the measures of an agent, a model and a judge. Start at `batch/run.py`."""
