"""The commands and their display. The logic is in the packages below."""
