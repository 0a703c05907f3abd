"""Holding another coding agent at its stop until its change passes `check`. Start at `turns.py`.

The agent waits for the hook twice in every turn. So only `turn_change.py` and `feedback.py`, which are needed once a
turn has changed something, may import what is slow to load, such as pydantic.
"""
