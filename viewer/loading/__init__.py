"""Finding stored work, and reading it into the records that the viewer shows."""
