"""Time and memory of `dubiety fit` and `dubiety predict` as a table of 60 rows grows wider."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import harness

COLUMNS = (2, 1500, 15_000, 20_000)
# The least of fits, so that the table's handling is what is measured.
FIT = "--target c0 --method map --hidden 2 --effort quick"


def usage(line: str, folder: str) -> tuple[float, int]:
    """The command's CPU seconds and peak megabytes."""
    command = [sys.executable, "-m", "dubiety", *line.split()]
    process = subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL)
    _, status, used = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"dubiety {line} failed")
    return used.ru_utime + used.ru_stime, used.ru_maxrss // 1000


def run(options: harness.Options) -> None:
    harness.header("columns", "fit: CPU seconds", "peak MB", "predict: CPU seconds", "peak MB")
    for columns in map(int, options.sets or COLUMNS):
        values = np.random.default_rng(0).normal(size=(60, columns)).round(4)
        with tempfile.TemporaryDirectory() as folder:
            pd.DataFrame(values).add_prefix("c").to_csv(Path(folder, "t.csv"), index=False)
            fit = usage(f"fit t.csv -o m.dub {FIT}", folder)
            harness.row([f"{columns:,}", *fit, *usage("predict m.dub t.csv -o out.csv", folder)])
