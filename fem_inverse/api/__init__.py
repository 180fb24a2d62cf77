"""Public names of the methods, by topic."""
