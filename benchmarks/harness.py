"""Options, timing and tables, for every case."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

_Result = TypeVar("_Result")
Clock = Callable[[], float]


@dataclass(frozen=True)
class Options:
    data: Path
    cores: int
    sets: Sequence[str]
    methods: Sequence[str]
    splits: int | None
    effort: str
    resume: Path | None


def timed(action: Callable[[], _Result], clock: Clock = time.perf_counter) -> tuple[_Result, float]:
    """The result of `action`, and its seconds."""
    start = clock()
    return action(), clock() - start


def race(
    contestants: Mapping[str, Callable[[], object]],
    rounds: int = 5,
    clock: Clock = time.perf_counter,
) -> dict[str, float]:
    """Each contestant's best seconds. They take turns, after an untimed round for compilers."""
    times = [
        {name: timed(run, clock)[1] for name, run in contestants.items()} for _ in range(rounds + 1)
    ]
    return {name: min(round_[name] for round_ in times[1:]) for name in contestants}


def estimate(values: Sequence[float], digits: int = 2) -> str:
    """The mean and its standard error."""
    mean = f"{statistics.fmean(values):.{digits}f}"
    if len(values) == 1:
        return mean
    return f"{mean} ± {statistics.stdev(values) / math.sqrt(len(values)):.{digits}f}"


def header(*names: str) -> None:
    """Begin a Markdown table."""
    row(names)
    row(["---"] * len(names))


def row(cells: Iterable[object]) -> None:
    texts = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)
