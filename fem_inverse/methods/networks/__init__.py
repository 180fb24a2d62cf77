"""Neural networks as plain arrays, and their training."""
