"""Peak memory of `dubiety predict` on long files, in a process of its own."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import harness
from dubiety import BayesianRegressor
from dubiety.methods import MCLMC

BLOCK = 100_000
# Time grows with the draws, and memory should not grow with the rows.
RUNS = {"12 draws": (MCLMC(chains=2, draws=6), 50), "default": ("auto", 5)}


def run(options: harness.Options) -> None:
    rng = np.random.default_rng(0)
    numbers = {name: rng.normal(50, 9, BLOCK).round(2) for name in "abc"}
    table = pd.DataFrame(numbers | {"kind": rng.choice(["oak", "elm", "ash"], BLOCK)})
    y = table["a"] + 20 * (table["kind"] == "oak") + rng.normal(size=BLOCK)
    header, block = table.to_csv(index=False).split("\n", 1)
    harness.header("model", "rows written", "peak MB", "CPU seconds")
    for name in options.methods or RUNS:
        method, blocks = RUNS[name]
        with tempfile.TemporaryDirectory() as folder:
            model, rows, out = (Path(folder, file) for file in ("model.dub", "in.csv", "out.csv"))
            BayesianRegressor(method, effort="quick").fit(table[:500], y[:500]).save(model)
            with rows.open("w") as file:
                file.writelines([header + "\n", *[block] * blocks])
            command = [sys.executable, "-m", "dubiety", "predict", model, rows, "-o", out]
            usage = os.wait4(subprocess.Popen(command).pid, 0)[2]
            with out.open() as file:
                written = sum(1 for _ in file) - 1
        seconds = usage.ru_utime + usage.ru_stime
        harness.row([name, f"{written:,}", usage.ru_maxrss // 1000, seconds])
