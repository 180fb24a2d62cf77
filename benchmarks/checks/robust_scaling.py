"""The robust fit of demos/tidal_basin.py on one rank and on two: the same answer, and its time."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

DEMO = Path(__file__).parents[2] / "demos" / "tidal_basin.py"


def run(ranks):
    with tempfile.TemporaryDirectory() as out:
        command = ["timeout", "600", "mpirun", "-n", str(ranks), sys.executable, DEMO, "--out", out]
        options = ["--scenarios", "32", "--fresh", "16"]
        printed = subprocess.run(command + options, check=True, capture_output=True, text=True)
        seconds = float(re.search(r"took (\S+) s", printed.stdout)[1])
        return seconds, json.loads(Path(out, "summary.json").read_text())


(one, alone), (two, shared) = (min((run(n) for _ in range(2)), key=lambda r: r[0]) for n in (1, 2))
difference = max(abs(shared[key] / value - 1) for key, value in alone.items())
print(json.dumps({"one_s": one, "two_s": two, "speedup": one / two, "difference": difference}))
assert difference < 1e-6
