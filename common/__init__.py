"""Small parts that every other package uses, and that know nothing of the others."""
