"""Time one row of one side. Each side's script ends by calling `serve`; see README.md.

This module runs in every peer's environment, so it needs no more than Python 3.11 and NumPy.
"""

import gc
import json
import resource
import sys
import time
from pathlib import Path

import numpy as np
import problems

# The first is the warm-up. The rest are as far apart as an optimiser's steps, or a Newton solve
# that starts from the last answer would cost nothing.
SHIFTS = (0.0, 0.1, 0.2, 0.3)


# A task gives, for one shift, the call to time and a function from its result to named answers.
def gradient(side, problem, shift):
    d = problem.direction(side["x"])
    m = problem.point(side["x"]) + shift * d
    return lambda: side["gradient"](m), lambda out: {"cost": out[0], "slope": np.dot(out[1], d)}


def hessian(side, problem, shift):
    m = problem.point(side["x"])
    if shift == 0:
        side["gradient"](m.copy())
    d = problem.direction(side["x"]) + shift * m
    return lambda: side["hessian"](d.copy()), lambda out: {"curvature": np.dot(out, d)}


def fit(side, problem, shift):
    return side["fit"], lambda out: {"cost": out}


TASKS = {"gradient": gradient, "hessian": hessian, "fit": fit}


def peak_megabytes():
    # On Linux, getrusage would count the parent's memory from before this process began.
    status = Path("/proc/self/status")
    if status.exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def serve(**builders):
    """Run the row that the command line names: PROBLEM TASK N [RESULT_FILE]."""
    name, task, n, *file = sys.argv[1:]
    problem = getattr(problems, name)
    side = builders[name](problem, int(n))
    seconds, answers = [], []
    for shift in SHIFTS:
        call, summarise = TASKS[task](side, problem, shift)
        gc.collect()
        start = time.perf_counter()
        out = call()
        seconds.append(time.perf_counter() - start)
        answers.append({key: float(value) for key, value in summarise(out).items()})
    result = {"seconds": min(seconds[1:]), "peak_mb": peak_megabytes(), "answers": answers}
    if "report" in side:  # on a call of its own, so that profiling slows no timed one
        result["report"] = side["report"](TASKS[task](side, problem, SHIFTS[-1] + 0.1)[0])
    if file:
        Path(file[0]).write_text(json.dumps(result))
    else:
        print(json.dumps(result))
