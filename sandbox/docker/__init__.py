"""The sandbox for any engine that speaks the Docker API, local or remote."""
