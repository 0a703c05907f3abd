"""Tasks, grading and batch runs. Internal: start from `batch.py` and `grading/grade.py`."""
