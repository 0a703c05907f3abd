"""Practice data for small models: bugs in small modules, with demonstrations and pairs."""
