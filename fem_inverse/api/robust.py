"""Public names: robust."""

__all__: list[str] = []
