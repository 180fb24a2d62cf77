"""Compiling forms so that neither a killed job nor a concurrent one spoils the cache."""

import fcntl
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from dolfinx import fem, jit
from mpi4py import MPI

from fem_inverse.runtime.counters import TOTAL

from .symbolic import Form, multiply_out_powers

# These let the compiler reorder and vectorise sums. Unlike -ffast-math they keep NaN and infinity.
FLAGS = ["-O3", "-g0", "-fno-math-errno", "-fno-trapping-math", "-fno-signed-zeros"]
FLAGS += ["-fassociative-math", "-freciprocal-math"]
# Unlike -march=native these become part of the cache's key, so unlike nodes can share a cache.
AVX2 = ["-mavx2", "-mfma"]
_SIMD = np.show_config(mode="dicts")["SIMD Extensions"]
HAS_AVX2 = not {"AVX2", "X86_V3"}.isdisjoint([*_SIMD.get("baseline", ()), *_SIMD.get("found", ())])


def compile_form(form: Form, comm: MPI.Comm) -> fem.Form:
    """Compile a form, or load it from the cache. Collective."""
    form = multiply_out_powers(form)
    name = comm.bcast(hashlib.sha256(form.signature().encode()).hexdigest()[:24])
    folder = jit.get_options()["cache_dir"] / "fem_inverse" / name
    flags = FLAGS + AVX2 * comm.allreduce(HAS_AVX2, MPI.LAND)
    options = {"cache_dir": folder, "cffi_extra_compile_args": flags, "timeout": 3600}
    TOTAL.compilations += 1
    with _exclusive(folder, comm.rank == 0):
        return fem.form(form, jit_options=options)


@contextmanager
def _exclusive(folder: Path, active: bool) -> Iterator[None]:
    """Hold a lock that dies with its process. Under it, an unfinished file must be an orphan."""
    if not active:
        yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        with suppress(OSError):  # some cluster file systems have no locks; FFCx then waits itself
            fcntl.flock(lock, fcntl.LOCK_EX)
            for source in folder.glob("*.c"):
                if not source.with_suffix(".c.cached").exists():
                    source.unlink()
        yield
