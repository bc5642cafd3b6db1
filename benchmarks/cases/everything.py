"""Each feature, through every interface that has it, on a small and a large synthetic table.

Times are CPU seconds. In brackets is a ratio: in Python, to the plain fit or prediction through
that interface; for a command, to the estimator's work plus importing the libraries. `--methods`
takes features and the names of methods.
"""

import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import dubiety
from benchmarks import harness
from dubiety.estimators.networks import dense_network
from dubiety.fitting import METHODS
from dubiety.likelihoods import Gaussian, StudentT

# Rows to fit and to predict, and the effort.
SIZES = {"small": (400, 400, "default"), "large": (20_000, 5_000, "quick")}
IMPORTS = "import torch, numba, pandas, sklearn.base; numba.njit(lambda: 0)()"
INPUTS = list("abcdefghijkl")
ROBUST = StudentT(heteroscedastic=True)
KEYWORDS = {"weight": "sample_weight", "exposure": "exposure", "censored": "censored"}


def cpu_time() -> float:
    """That of this process and of the commands that it has run."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def gamma(f: torch.Tensor) -> torch.distributions.Distribution:
    return torch.distributions.Gamma(2.0, 2 / f[..., 0].exp())


@dataclass(frozen=True)
class Feature:
    """A `target` of `table`, with any column that has a `role`. `likelihood` is for `fit`."""

    target: str = "y"
    role: str | None = None
    likelihood: Any = ROBUST
    through: tuple[str, ...] = ("fit", "estimator", "command")
    method: str = "auto"


FEATURES = {
    "plain": Feature(),
    "weights": Feature(role="weight"),
    "exposure": Feature("claims", "exposure", through=("estimator", "command")),
    "censoring": Feature("time", "censored", through=("estimator", "command")),
    "shapes": Feature("humps", through=("estimator", "command")),
    "validation": Feature(through=("fit",)),
    "networks": Feature(through=("fit",)),
    "own-likelihood": Feature("amount", likelihood=gamma, through=("fit", "estimator")),
}
for _name, _method in METHODS.items():
    FEATURES[_name] = Feature(
        likelihood=ROBUST if _method().takes(ROBUST) else Gaussian(), method=_name
    )


def table(rows: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.normal(size=(rows, len(INPUTS))), columns=INPUTS)
    signal = np.sin(x["a"] * x["b"]) + abs(x["c"]) - x["d"]
    amount, exposure = rng.gamma(2, np.exp(signal / 3) / 2), rng.uniform(0.1, 1, rows)
    follow_up = rng.exponential(3, rows)
    return x.assign(
        y=signal + 0.3 * rng.normal(size=rows),
        amount=amount,
        claims=rng.binomial(1, exposure / 2) * amount,
        time=np.minimum(amount, follow_up),
        humps=rng.normal(20 + 2 * signal + 30 * rng.binomial(1, 0.2, rows), 2).round(),
        weight=rng.lognormal(size=rows),
        exposure=exposure,
        censored=amount > follow_up,
    )


def by_fit(name: str, train: pd.DataFrame, effort: str) -> Callable[[], Any]:
    feature, options = FEATURES[name], {}
    data = (train[INPUTS], train[feature.target])
    widths = [len(INPUTS), 30, 30, 30, 2 if feature.likelihood is ROBUST else 1]
    net: Any = dense_network(widths, "relu")
    if feature.role:
        options = {KEYWORDS[feature.role]: train[feature.role]}
    if name in ("validation", "networks"):
        held = table(len(train) // 4, 3)
        options = {"validation": (held[INPUTS], held[feature.target])}
    if name == "networks":  # the time does not depend on how well they were trained
        net, options["pretrained"] = [dense_network(widths, "relu", s) for s in range(5)], True
    options |= {"method": feature.method, "effort": effort}
    return partial(dubiety.fit, net, data, feature.likelihood, **options)


def by_estimator(name: str, train: pd.DataFrame, effort: str) -> Callable[[], Any]:
    feature = FEATURES[name]
    likelihood = gamma if feature.likelihood is gamma else "auto"
    model = dubiety.BayesianRegressor(feature.method, effort=effort, likelihood=likelihood)
    options = {KEYWORDS[feature.role]: train[feature.role]} if feature.role else {}
    return partial(model.fit, train[INPUTS], train[feature.target], **options)


def in_python(fit: Callable[[], Any], feature: Feature, new: pd.DataFrame) -> list[float]:
    """Seconds to fit; to predict a mean, a standard deviation and an interval; and for one row."""
    model, fitting = harness.timed(fit, cpu_time)
    method = getattr(model, "predict_dist", model.predict)
    options = {"exposure": 0.5} if feature.role == "exposure" else {}

    def predict(x: pd.DataFrame) -> Any:
        p = method(x, **options)
        return p.mean, p.std, p.interval(0.9)

    x = new[INPUTS]
    whole = harness.race({"all": partial(predict, x)}, 1, cpu_time)
    single = harness.race({"one": partial(predict, x[:1])}, 10, cpu_time)
    return [fitting, whole["all"], single["one"]]


def command(folder: Path, *arguments: str) -> float:
    call = partial(subprocess.run, cwd=folder, check=True, capture_output=True)
    return harness.timed(partial(call, [sys.executable, *arguments]), cpu_time)[1]


def by_command(feature: Feature, train: pd.DataFrame, effort: str, folder: Path) -> list[float]:
    roles = [feature.role] if feature.role else []
    train[[*INPUTS, feature.target, *roles]].to_csv(folder / "train.csv", index=False)
    fitting = f"fit train.csv --target {feature.target} --method {feature.method} --effort {effort}"
    fitting += "".join(f" --{role} {role}" for role in roles)
    lines = (f"{fitting} -o model.dub", "predict model.dub new.csv -o out.csv")
    return [command(folder, "-m", "dubiety", *line.split()) for line in lines]


def cells(seconds: list[float], floors: list[float]) -> list[str]:
    return [f"{s:.2g} ({s / floor:.1f})" for s, floor in zip(seconds, floors, strict=True)]


def run(options: harness.Options) -> None:
    asked = options.methods or [name for name in FEATURES if name not in METHODS]
    chosen = {name: FEATURES[name] for name in ("plain", *asked)}
    interfaces = {"fit": by_fit, "estimator": by_estimator}
    for name, feature in chosen.items():  # loads what is compiled
        for through in interfaces.keys() & feature.through:
            in_python(interfaces[through](name, table(400, 0), "quick"), feature, table(2, 0))
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        imports = min(command(folder, "-c", IMPORTS) for _ in range(2))
        usage = command(folder, "-m", "dubiety", "--help")
        print(f"Importing the libraries: {imports:.2f} s. --help: {usage:.2f} s.")
        for size in options.sets or SIZES:
            rows, predicted, effort = SIZES[size]
            train, new, plain = table(rows, 1), table(predicted, 2), {}
            new[[*INPUTS, "exposure"]].to_csv(folder / "new.csv", index=False)
            print(f"\n{size}: {rows:,} rows fitted at {effort} effort, {predicted:,} predicted\n")
            harness.header("feature", "through", "fit, s", "predict, s", "one row, s")
            for name, feature in chosen.items():
                for through in (key for key in interfaces if key in feature.through):
                    seconds = in_python(interfaces[through](name, train, effort), feature, new)
                    harness.row(
                        [name, through, *cells(seconds, plain.setdefault(through, seconds))]
                    )
                if "command" in feature.through:
                    floors = [work + imports for work in seconds[:2]]
                    found = by_command(feature, train, effort, folder)
                    harness.row([name, "command", *cells(found, floors), ""])
