"""The four tools: what the model is told of them (`specs.py`), and what they do (`toolbox.py`)."""
