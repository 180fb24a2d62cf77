"""Ready-made models, written with the public API alone."""

from .heat import heat_conduction, laser_flash
from .parabolic import parabolic_source

__all__ = ["heat_conduction", "laser_flash", "parabolic_source"]
