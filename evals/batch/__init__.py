"""Solving and grading many tasks, as `ctxagent eval swebench` does. Start at `run.py`."""
