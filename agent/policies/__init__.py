"""From a history to the next turn. `base.py` has the interface, and `ctxagent.models` asks the model."""
