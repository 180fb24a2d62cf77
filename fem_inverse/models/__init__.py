"""Ready-made models."""

from . import pom1
from .allen_cahn import allen_cahn, double_well, semilinear, tracking
from .aquifer import pumping_test
from .cell_migration import scratch_assay
from .electrodes import complete_electrode, disc_with_electrodes, electrode_voltages
from .heat import heat_conduction, laser_flash
from .membrane import membrane
from .parabolic import parabolic_source
from .resistivity import apparent_resistivity, resistivity
from .section import section_mesh
from .shallow_water import Inflow, Level, Tide, Wall, shallow_water, tidal_channel
from .thin_plate import thin_plate, thin_plate_on_box

__all__ = [
    "Inflow",
    "Level",
    "Tide",
    "Wall",
    "allen_cahn",
    "apparent_resistivity",
    "complete_electrode",
    "disc_with_electrodes",
    "double_well",
    "electrode_voltages",
    "heat_conduction",
    "laser_flash",
    "membrane",
    "parabolic_source",
    "pom1",
    "pumping_test",
    "resistivity",
    "scratch_assay",
    "section_mesh",
    "semilinear",
    "shallow_water",
    "thin_plate",
    "thin_plate_on_box",
    "tidal_channel",
    "tracking",
]
