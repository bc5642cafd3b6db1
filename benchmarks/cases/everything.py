"""Every method, through every interface, on a small and a large synthetic table.

A figure in brackets is the time over its floor. That of a fit or a prediction is the time spent in
the dense kernel, which is all arithmetic. That of saving or loading is writing or reading as many
bytes. That of a command is the same work in Python, plus importing the libraries.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import dubiety
from benchmarks import harness
from dubiety.estimators.networks import dense_network
from dubiety.fitting import METHODS
from dubiety.likelihoods import Gaussian, StudentT
from dubiety.network.compiled import kernel

# Rows to fit and to predict, and the effort.
SIZES = {"small": (400, 400, "default"), "large": (30_000, 10_000, "quick")}
IMPORTS = "import torch, numba, pandas, sklearn.base; numba.njit(lambda: 0)()"


def table(rows: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.normal(size=(rows, 12)), columns=list("abcdefghijkl"))
    return x, np.sin(x["a"] * x["b"]) + abs(x["c"]) - x["d"] + 0.3 * rng.normal(size=rows)


def with_floor(action: Callable[[], Any]) -> tuple[Any, float, str]:
    """The result, the seconds, and a cell that also gives those over the kernel's."""
    run, inside = kernel.run, []
    kernel.run = lambda *arguments: inside.append(harness.timed(partial(run, *arguments))[1])
    try:
        result, seconds = harness.timed(action)
    finally:
        kernel.run = run
    ratio = f" ({seconds / sum(inside):.1f})" if sum(inside) > 0.02 * seconds else ""
    return result, seconds, f"{seconds:.2g}" + ratio if seconds < 10 else f"{seconds:.0f}" + ratio


def write(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def in_python(fit: Callable, predict: Callable, load: Callable, x: Any, path: Path) -> tuple:
    """The cells, and the seconds for what each of the two commands does."""
    model, fitting, fitted = with_floor(fit)
    p, _, predicted = with_floor(lambda: ((p := predict(model, x)).std, p)[1])
    whole = harness.timed(lambda: ((q := predict(model, x)).std, q.interval(0.9)))[1]
    intervals, row = harness.timed(partial(p.interval, 0.9))[1], x[:1]
    model.save(path)
    runs = {"row": lambda: predict(model, row).std, "save": partial(model.save, path), "load": load}
    runs |= {
        "write": partial(write, path.with_name("raw"), path.read_bytes()),
        "read": path.read_bytes,
    }
    ms = {name: 1e3 * seconds for name, seconds in harness.race(runs, 2).items()}
    files = (f"{ms[a]:.0f} ({ms[a] / ms[b]:.0f})" for a, b in (("save", "write"), ("load", "read")))
    return [fitted, predicted, f"{intervals:.2g}", f"{ms['row']:.1f}", *files], fitting, whole


def command(folder: Path, *arguments: str) -> float:
    call = partial(subprocess.run, cwd=folder, check=True, capture_output=True)
    return harness.timed(partial(call, [sys.executable, *arguments]))[1]


def one(name: str, size: str, folder: Path, imports: float) -> None:
    rows, predicted, effort = SIZES[size]
    (x, y), new, path = table(rows, 1), table(predicted, 2)[0], folder / "model.dub"
    x.assign(y=y).to_csv(folder / "train.csv", index=False)
    new.to_csv(folder / "new.csv", index=False)
    method = METHODS[name]()
    robust = StudentT(heteroscedastic=True)
    noise = robust if method.takes(robust) else Gaussian()
    net = dense_network([12, 30, 30, 30, 1 + noise.varies], "relu")
    fit = partial(dubiety.fit, net, (x, y), noise, method=name, effort=effort)
    cells, *_ = in_python(
        fit, lambda m, x: m.predict(x), partial(dubiety.load, path, net), new, path
    )
    harness.row([name, "`fit`", *cells])
    fit = partial(dubiety.BayesianRegressor(name, effort=effort).fit, x, y)
    cells, *floors = in_python(
        fit, lambda m, x: m.predict_dist(x), partial(dubiety.load, path), new, path
    )
    harness.row(["", "estimator", *cells])
    fitting = f"fit train.csv --target y --method {name} --effort {effort} -o model.dub"
    lines = (fitting, "predict model.dub new.csv -o out.csv")
    seconds = [command(folder, "-m", "dubiety", *line.split()) for line in lines]
    cells = [
        f"{s:.1f} ({s / (floor + imports):.1f})" for s, floor in zip(seconds, floors, strict=True)
    ]
    harness.row(["", "command", *cells, "", "", "", ""])


def run(options: harness.Options) -> None:
    for name in options.methods or METHODS:  # loads what is compiled
        dubiety.BayesianRegressor(name, hidden=2, effort="quick").fit(
            *table(20, 0)
        ).predict_interval(table(2, 0)[0])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        imports = min(command(folder, "-c", IMPORTS) for _ in range(3))
        first = "import dubiety as d; d.BayesianRegressor(effort='quick').fit([[0], [1]], [0, 1])"
        times = [command(folder, *a) for a in (("-m", "dubiety", "--help"), ("-c", first))]
        print(f"Importing the libraries: {imports:.2f} s. --help: {times[0]:.2f} s. ", end="")
        print(f"A first, tiny fit in a new process: {times[1]:.2f} s.")
        for size in options.sets or SIZES:
            print(f"\n{size}: {SIZES[size][0]:,} rows, effort {SIZES[size][2]}\n")
            harness.header(
                "method",
                "through",
                "fit s",
                "predict s",
                "intervals s",
                "one row ms",
                "save ms",
                "load ms",
            )
            for method in options.methods or METHODS:
                one(method, size, folder, imports)
