"""Public names: bayes."""

__all__: list[str] = []
