"""Programs that run inside a set-up sandbox, with the project's own Python or Node."""
