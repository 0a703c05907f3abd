"""Hooks that are copied into the sandbox. The Python ones run on the project's own Python, from 3.6 on."""
