"""The vLLM server that ctxagent starts itself, and the promoted adapters on it. Start from `managed.py`."""
