"""How large the error is, and how fast it falls."""
