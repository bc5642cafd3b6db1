"""Choosing a dense network's size by its evidence (MacKay 1992)."""

import math
from collections.abc import Callable
from typing import Any

from torch import nn

from dubiety import fitting
from dubiety.laplace.method import Laplace
from dubiety.model.likelihoods import Continuous, Gaussian, Likelihood

# Hidden widths, from the largest network to none at all.
CANDIDATES = ((30, 30, 30), (16, 16), (32,), (16,), (8,), (4,), ())
# A larger network must be this much more probable, in nats, than a smaller.
_MARGIN = 1.0


def by_evidence(
    build: Callable[[list[int]], nn.Module],
    data: tuple[Any, Any],
    likelihood: Likelihood,
    outputs: int,
    seed: int,
    effort: str,
    progress: bool | None,
) -> tuple[list[int], str]:
    """The best hidden widths, and a line for the summary. `build` takes every layer's width."""
    x, y = data
    if isinstance(likelihood, Continuous):
        likelihood, outputs = Gaussian(), math.prod(y.shape[1:])
    structure, found = "auto", {}
    for hidden in CANDIDATES:
        posterior = fitting.fit(
            build([x.shape[1], *hidden, outputs]),
            data,
            likelihood,
            distributed=False,
            method=Laplace(structure=structure),
            seed=seed,
            effort=effort,
            progress=progress,
        )
        # Evidences are comparable only under one structure, which the largest network sets.
        structure, found[hidden] = posterior.results["structure"], posterior.log_evidence
    best = next(h for h in CANDIDATES[::-1] if found[h] > max(found.values()) - _MARGIN)
    listed = ", ".join(f"{_name(hidden)}: {found[hidden]:,.1f}" for hidden in CANDIDATES[::-1])
    return list(best), f"{_name(best)}, chosen by log evidence ({listed})"


def _name(hidden: tuple[int, ...]) -> str:
    return "-".join(map(str, hidden)) or "none"
