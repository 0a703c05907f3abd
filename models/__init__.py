"""Every way to ask a model and to serve one. `chat.py` and `tokens.py` hold the two interfaces."""
