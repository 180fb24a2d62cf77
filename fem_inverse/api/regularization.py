"""Public names: regularization."""

__all__: list[str] = []
