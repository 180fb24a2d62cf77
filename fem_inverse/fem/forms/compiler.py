"""Compiling forms and expressions so that no killed or concurrent job spoils the cache.

FFCx builds inside its cache, and takes a half-written file for the work of a job that is still
running. Here each module is built in a private folder, which is then renamed into the cache. A
rename is atomic, also on cluster file systems whose locks do not reach other nodes, so a folder in
the cache is always complete. Two jobs that need the same module may both build it; the first wins.
"""

import shutil
import sysconfig
from contextlib import suppress
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ffcx
import numpy as np
from dolfinx import default_scalar_type, fem, jit
from ffcx.naming import compute_signature
from mpi4py import MPI

from fem_inverse.errors import collectively
from fem_inverse.runtime.counters import TOTAL
from fem_inverse.runtime.progress import Activity
from fem_inverse.spaces import Array

from .cell_means import with_cell_means
from .quadrature import without_lone_points
from .submeshes import entity_maps
from .symbolic import Expr, Form, multiply_out_powers

FLAGS = ["-O3", "-g0", "-fno-math-errno", "-fno-trapping-math", "-fno-signed-zeros"]
FLAGS += ["-fassociative-math", "-freciprocal-math"]
"""These let the compiler reorder and vectorise sums. Unlike -ffast-math they keep NaN and infinity.

They are read at each compilation, so a test of many small forms can replace them by `["-O0"]`.
"""
AVX2 = ["-mavx2", "-mfma"]
"""Unlike -march=native these are part of the cache's key, so different processors can share it."""
WIDE = 200
"""A derivative in more scalars than this is optimised less. The compiler's time would grow faster
than their square, to half a minute for 500."""
_SIMD = np.show_config(mode="dicts")["SIMD Extensions"]
HAS_AVX2 = not {"AVX2", "X86_V3"}.isdisjoint([*_SIMD.get("baseline", ()), *_SIMD.get("found", ())])


def compile_form(form: Form, comm: MPI.Comm) -> fem.Form:
    """Compile a form, or load it from the cache. Collective."""
    form = multiply_out_powers(without_lone_points(with_cell_means(form)))
    points = [integral.metadata().get("quadrature_points", ()) for integral in form.integrals()]
    sizes = [argument.ufl_element().reference_value_size for argument in form.arguments()]
    options = _build(form, points, comm, max(sizes, default=0) > WIDE)
    return fem.form(form, jit_options=options, entity_maps=entity_maps(form))


def compile_expression(expression: Expr, points: Array, comm: MPI.Comm) -> fem.Expression:
    """Compile an expression at points of the reference cell, or load it. Collective."""
    options = _build((expression, points), [points], comm)
    return fem.Expression(expression, points, comm, jit_options=options, dtype=default_scalar_type)


def _build(
    source: Any, points: list[Array], comm: MPI.Comm, is_wide: bool = False
) -> dict[str, Any]:
    """See that the cache holds the module, and give the options with which DOLFINx loads it."""
    flags = FLAGS + AVX2 * comm.allreduce(HAS_AVX2, MPI.LAND) + ["-O1"] * is_wide
    options = jit.get_options({"cffi_extra_compile_args": flags})
    # The folder's name covers all that FFCx names a module by, so that loading never compiles. It
    # also covers every digit of the points, which FFCx knows only as NumPy prints them.
    settings = [flags, options["cffi_debug"], sorted(ffcx.get_options().items())]
    settings += [
        sysconfig.get_config_vars("CFLAGS", "SOABI"),
        [np.ravel(p).tolist() for p in points],
    ]
    folder = options["cache_dir"] / "fem_inverse" / compute_signature([source], str(settings))
    TOTAL.compilations += 1
    # The other ranks wait for the first, and then build only if their node has a cache of its own.
    for my_turn in (comm.rank == 0, comm.rank > 0):
        with collectively(comm):
            if my_turn and not _is_cached(folder):
                with Activity("compiling a form"):
                    _build_privately(source, options, folder)
    return options | {"cache_dir": folder}


def _is_cached(folder: Path) -> bool:
    """Whether the module is there. A folder that a purge of old files has damaged is removed."""
    if not folder.exists():
        return False
    complete = all(any(folder.glob(f"*{end}")) for end in (".c", ".cached", EXTENSION_SUFFIXES[0]))
    if not complete:
        shutil.rmtree(folder, ignore_errors=True)
    return complete


def _build_privately(source: Any, options: dict[str, Any], folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    # NFS cannot delete the module of a job that lost the race, since that job has loaded it.
    with TemporaryDirectory(
        ".unfinished", dir=folder.parent, ignore_cleanup_errors=True
    ) as private:
        built, scalar = Path(private) / "module", {"scalar_type": default_scalar_type}
        jit.ffcx_jit(MPI.COMM_SELF, source, scalar, options | {"cache_dir": built})
        with suppress(OSError):  # another job has put the same module there in the meantime
            built.rename(folder)
