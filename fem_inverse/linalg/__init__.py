"""Linear algebra for operators that are known only by their actions."""
