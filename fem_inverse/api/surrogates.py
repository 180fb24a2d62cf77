"""Public names: surrogates."""

__all__: list[str] = []
