"""Public names: profiles."""

__all__: list[str] = []
