"""The thorough effort: short trials on held-out rows choose a design, which then gets all rows."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch import Tensor

from dubiety.data import Data
from dubiety.estimators.design import Design
from dubiety.estimators.recipe import Recipe
from dubiety.estimators.shape import SIMPLEST
from dubiety.fitting import SAMPLING_WORK
from dubiety.inference.samples import Samples
from dubiety.model.priors import Hierarchical
from dubiety.runtime.files import PathLike
from dubiety.sampling.blend import Blend
from dubiety.sampling.mclmc import usual_steps
from dubiety.tables.columns import Number
from dubiety.tables.encode import Encoder
from dubiety.tables.knots import Knotted

_LEAST_ROWS = 100  # with fewer, a fifth of them cannot tell designs apart
_TRIAL_ROWS = 10_000
_KNOTS, _ALL_KNOTS = 16, 512  # for one number, and for all together
_FINE_KNOTS, _FINE_COLUMNS = 512, 2
_MOST_WHITENED = 256


def _size(widths: list[int]) -> int:
    return sum((inputs + 1) * units for inputs, units in pairwise(widths))


def suits(recipe: Recipe, rows: Data) -> bool:
    """Whether a table is large enough for trials, and small enough for steps on all rows.

    The designs bring their own prior, and their scores count each row once, as it stands.
    """
    plain = recipe.prior == Hierarchical() and rows.weight is rows.exposure is rows.censored is None
    return (
        plain
        and len(rows) >= _LEAST_ROWS
        and len(rows) * _size(recipe.widths(rows)) <= SAMPLING_WORK
    )


@dataclass(frozen=True)
class Search:
    """A table, and the `recipe` that the default effort would follow."""

    recipe: Recipe
    frame: pd.DataFrame
    rows: Data
    widen: bool  # whether the hidden layers may grow with the rows
    any_activation: bool

    @property
    def encoder(self) -> Encoder:
        return self.recipe.encoder

    @property
    def x(self) -> np.ndarray:
        return np.asarray(self.rows.x)

    @property
    def y(self) -> np.ndarray:
        return self.rows.y.numpy()

    @property
    def widths(self) -> list[int]:
        return self.recipe.widths(self.rows)

    def run(self, checkpoint: PathLike | None) -> tuple[Recipe, Samples]:
        """The chosen recipe, and the posterior."""
        design, level, note = self._choose()
        (*hidden, outputs), growth = self.widths[1:], 1.0
        if self.widen:  # beyond some ten thousand rows, the usual network underfits
            growth = min(2.2, max(1, math.sqrt(len(self.y) / 9000)))
            hidden = [6 * round(units * growth / 6) for units in hidden]  # the kernel's block
        widths = [design.encoder.width, *hidden, outputs]
        chains, steps = 8 if growth < 1.5 else 6, self._steps(widths, 1.5)
        draws = max(16_000 // _size(widths), 160) // chains
        method = Blend(
            chains=chains,
            level=level * chains // 2,
            steps=steps,
            draws=min(draws, 300, steps // 16),
            start_effort=max(growth, 2 if _size(widths) < len(self.y) else 1),
        )
        x = self.x if design.encoder is self.encoder else design.encoder.remember(self.frame)
        posterior = self._fit(design, widths, x, self.y, method=method, checkpoint=checkpoint)
        posterior.notes["design"] = note
        return self._recipe(design, widths), posterior

    def _choose(self) -> tuple[Design, bool, str]:
        """The design, whether half the chains should have constant noise, and the reason."""
        order = np.random.default_rng(self.recipe.seed).permutation(len(self.y))[:_TRIAL_ROWS]
        held, kept = np.split(order, [len(order) // 5])
        # Whitening needs a sound estimate of the correlations.
        whitened = len(self.encoder.numbers) <= min(_MOST_WHITENED, len(kept) / 5)
        plain = Design("plain", self.encoder, self.recipe.activation, False)
        smooth = Design(
            "smooth", self.encoder, "silu" if self.any_activation else plain.activation, whitened
        )
        trials = [(d, self._trial(d, self.x[kept], self.y[kept])) for d in (plain, smooth)]
        fine = self._fine_columns(trials[1][1], kept)
        knotted = Design("knotted", self._knotted(fine), plain.activation, whitened)
        inputs = knotted.encoder.encode(self.frame.iloc[order])
        trials.append((knotted, self._trial(knotted, inputs[len(held) :], self.y[kept])))
        options, scores = [], []
        for design, posterior in trials[::-1]:
            x = inputs[: len(held)] if design is knotted else self.x[held]
            for level, score in _scores(posterior, x, self.y[held]).items():
                options.append((design, level))
                scores.append(score)
        # The first is most often the best, so another must beat it by two standard errors.
        gains = torch.stack(scores) - scores[0]
        errors = gains.std(1) / math.sqrt(len(held))
        design, level = options[int((gains.mean(1) - 2 * errors).argmax())]
        listed = ", ".join(
            f"{d.name}{' and blended' * blended} {gain:+.2f}"
            for (d, blended), gain in zip(options, gains.mean(1).tolist(), strict=True)
        )
        name = design.name + " and blended" * level
        return design, level, f"{name}, chosen by scores on {len(held):,} held-out rows ({listed})"

    def _trial(self, design: Design, x: np.ndarray, y: np.ndarray) -> Samples:
        widths = [design.encoder.width, *self.widths[1:]]
        level = 2 if self.recipe.likelihood == SIMPLEST else 0
        steps, start = max(256, self._steps(widths, 0.25)), 1.0
        if _size(widths) > len(y):  # training would overfit, which a short run cannot forget
            steps, start = 2 * steps, 0.2
        method = Blend(
            chains=2 + level, level=level, steps=steps, draws=16, start_effort=start, trial=True
        )
        return self._fit(design, widths, x, y, method=method)

    def _fit(
        self, design: Design, widths: list[int], x: np.ndarray, y: np.ndarray, **options: Any
    ) -> Samples:
        return design.fit(self._recipe(design, widths), x, y, **options)

    def _recipe(self, design: Design, widths: list[int]) -> Recipe:
        hidden = tuple(widths[1:-1])
        return replace(
            self.recipe, encoder=design.encoder, hidden=hidden, activation=design.activation
        )

    def _steps(self, widths: list[int], effort: float) -> int:
        """`effort` times the default's steps, and fewer for a larger network than the default's."""
        usual = _size(self.widths)
        steps = effort * usual_steps(usual, len(self.y))
        return math.ceil(steps * math.sqrt(usual / _size(widths)))

    def _fine_columns(self, posterior: Samples, rows: np.ndarray) -> list[str]:
        """The numbers along which neighbouring rows share their errors: detail that was missed."""
        predictive = posterior.predict(self.x[rows]).to("cpu")
        if predictive.is_classification:
            probs, labels = predictive.probs.numpy().reshape(len(rows), -1), self.y[rows, None]
            errors = (labels if predictive.binary else labels == np.arange(probs.shape[1])) - probs
        else:
            errors = (self.y[rows] - predictive.mean.numpy()).reshape(len(rows), -1)
            errors = stats.rankdata(errors, axis=0) - (len(rows) + 1) / 2
        shared = {}
        for name, place in self.encoder.numbers.items():
            if len(np.unique(values := self.x[rows, place])) > _KNOTS:
                along = errors[np.argsort(values, kind="stable")]
                shared[name] = (along[1:] * along[:-1]).sum() / ((along**2).sum() + 1e-30)
        strongest = sorted(shared, key=lambda name: -shared[name])[:_FINE_COLUMNS]
        return [name for name in strongest if shared[name] > 0.1 + 4 / math.sqrt(len(rows))]

    def _knotted(self, fine: list[str]) -> Encoder:
        columns, numbers = [], self.encoder.numbers
        coarse = min(_KNOTS, _ALL_KNOTS // max(1, len(numbers)))
        for column in self.encoder.columns:
            if isinstance(column, Number):
                counts = [coarse] + [min(_FINE_KNOTS, len(self.y) // 12)] * (column.name in fine)
                column = Knotted.at_quantiles(column, self.x[:, numbers[column.name]], counts)
            columns.append(column)
        return replace(self.encoder, columns=columns)


def _scores(posterior: Samples, x: np.ndarray, y: np.ndarray) -> dict[bool, Tensor]:
    """Each row's score under a pair of chains: with one of constant noise, and with none.

    It is the log density, plus for numbers that of a normal about the mean, which rewards a small
    squared error.
    """

    def score(chains: list[int]) -> Tensor:
        pair = replace(posterior, states=posterior.states[:, chains])
        predictive = pair.predictive(x, torch.float64).to("cpu")
        if predictive.is_classification:
            return predictive.log_prob(y)
        squares = (torch.tensor(y) - predictive.mean).reshape(len(y), -1).square() + 1e-300
        normal = -0.5 * (squares / squares.mean(0) + squares.mean(0).log())
        return predictive.log_prob(y) + normal.sum(1)

    if posterior.states.shape[1] == 2:
        return {False: score([0, 1])}
    return {True: (score([0, 2]) + score([1, 3])) / 2, False: score([0, 1])}
