"""The thorough effort: default fits of a few recipes compete on held-out rows."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubiety.data import Data
from dubiety.estimators.design import Design, Style, Table
from dubiety.estimators.recipe import Recipe
from dubiety.inference import holdout
from dubiety.model.predictive import Predictive

_FEWEST_ROWS = 100  # with fewer, a fifth of them cannot tell recipes apart
_FEW_ROWS, _MOST_ROWS = 2500, 10_000
# Chains that start from trained networks and see every row keep detail that minibatches wash out.
_EXACT = {"method": "mclmc", "effort": "default"}


def suits(rows: Data) -> bool:
    """Whether there are rows enough, whose scores count each of them once, as it stands."""
    return len(rows) >= _FEWEST_ROWS and rows.weight is rows.exposure is rows.censored is None


def choose(recipe: Recipe, table: Table, given: dict[str, Any]) -> tuple[Recipe, str]:
    """`recipe`, unless another is better by a standard error; and a line for the summary.

    Each keeps the fields that the user has `given`.
    """
    wider = tuple(units * 3 // 2 for units in recipe.hidden)
    few = len(table.rows) <= _FEW_ROWS
    variants: dict[str, tuple[Style, dict[str, Any]]] = {
        "the default": (Style(), {}),
        "smooth": (Style(whitened=True), {"activation": "silu", "hidden": wider}),
        "detailed": (Style(ramps=True), {"options": _EXACT} if few else {}),
        "shallow": (Style(), {"hidden": recipe.hidden[:1]}),
    }

    def varied(name: str, rows: Table) -> Recipe:
        style, fields = variants[name]
        return replace(
            recipe,
            design=Design.of(rows, recipe.seed, replace(style, plain=given.get("hidden") == ())),
            **fields | given,
        )

    def trial(name: str) -> Tensor:
        rival = varied(name, kept)
        if rival.options:
            rival = replace(rival, options=_EXACT | {"effort": "quick"})
        x = rival.design.encoder.encode(held.frame, held.values)
        return _scores(rival.fit().predictive(x, torch.float64).to("cpu"), held.rows.y)

    kept, held = _split(table, recipe.seed)
    scores = torch.stack([trial(name) for name in variants])
    gains = (scores - scores[0]).nan_to_num(0, 0, 0)
    margins = gains.mean(1) - gains.std(1) / math.sqrt(gains.shape[1])
    best = list(variants)[int(margins.nan_to_num().argmax())]
    pairs = list(zip(variants, gains.mean(1).tolist(), strict=True))[1:]
    listed = ", ".join(f"{name} {gain:+.3f}" for name, gain in pairs)
    note = f"{best}, chosen by scores on {gains.shape[1]:,} held-out rows ({listed})"
    return varied(best, table), note


def _split(table: Table, seed: int) -> tuple[Table, Table]:
    y = table.rows.y
    some = np.sort(np.random.default_rng(seed).permutation(len(y))[:_MOST_ROWS])
    classes = None if y.is_floating_point() else y.numpy()[some]
    held = holdout.folds(len(some), 5, seed, classes=classes)[0]
    return table[some[holdout.others(len(some), held)]], table[some[held]]


def _scores(predictive: Predictive, y: Tensor) -> Tensor:
    """Each row's log density.

    For numbers, it is averaged with that of a normal about the mean, which rewards a small error.
    """
    if predictive.is_classification:
        return predictive.log_prob(y)
    squares = (y - predictive.mean).reshape(len(y), -1).square() + 1e-300
    normal = -0.5 * (squares / squares.mean(0) + squares.mean(0).log())
    return (predictive.log_prob(y) + normal.sum(1)) / 2
