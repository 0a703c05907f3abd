"""Getting an issue's text and images from a file, the command line or GitHub. Start from `issue.py`."""
