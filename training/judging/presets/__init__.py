"""Recipes for `ctxagent judge train`."""
