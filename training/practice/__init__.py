"""Practice data for small models: one-line bugs in small functions, with demonstrations and pairs."""
