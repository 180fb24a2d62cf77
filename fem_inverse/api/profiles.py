"""Public names: profiles."""

from ..profiles.ellipsoid import ellipsoid
from ..profiles.profile import profile
from ..regularization.ivanov import ivanov

__all__ = ["ellipsoid", "ivanov", "profile"]
