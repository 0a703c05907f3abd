"""Scripts that are copied into the sandbox. They run on the project's own Python."""
