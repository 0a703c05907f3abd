"""Scripts that are copied into the sandbox. They run on the task's own Python, and need only its standard library."""
