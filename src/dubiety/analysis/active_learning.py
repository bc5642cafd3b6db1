"""Which unlabelled rows to measure next."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubiety import data
from dubiety.errors import InputError, InputTypeError, require_count
from dubiety.inference.posterior import Posterior
from dubiety.model.predictive import Predictive
from dubiety.runtime import budget

GOALS = ("learn", "maximize", "minimize")
_DRAWS = 256
# Two rows are near-duplicates if their function values are this correlated across draws.
_ALIKE = 0.995


def suggest(
    model: Any,
    pool: Any,
    n: int = 10,
    *,
    goal: str = "learn",
    best: float | None = None,
    seed: int = 0,
) -> np.ndarray:
    """The places in `pool` of the `n` rows most worth measuring, the best first.

    Each choice allows for those before it, so the batch does not ask one question twice.

    Args:
        model: A posterior, or a fitted estimator.
        pool: Candidate inputs, as `predict` takes them.
        n: How many rows to choose.
        goal: ``"learn"`` chooses by information gain (MacKay 1992). ``"maximize"`` and
            ``"minimize"`` choose by the expected improvement of one numeric target over `best`.
        best: The best value so far. An estimator knows that of its training rows, unless it has
            exposure. Rows are then compared, and `best` is given, for one unit of that.
        seed: For the draws of the function.

    >>> x = np.linspace(0, 1, 50)[:, None]
    >>> y = x[:, 0] + np.random.default_rng(0).normal(0, 0.1, 50)
    >>> model = dubiety.BayesianRegressor(hidden=8, effort="quick").fit(x, y)
    >>> dubiety.suggest(model, [[0.5], [4.0], [4.0], [-3.0]], 2).sum().item() in (4, 5)
    True
    """
    require_count("n", n)
    if goal not in GOALS:
        raise InputError(f"goal must be one of {', '.join(GOALS)}, not {goal!r}.")
    if not isinstance(model, Posterior) and not hasattr(model, "sample_encoded"):
        raise InputTypeError(f"A {type(model).__name__} is not a posterior or a dubiety estimator.")
    x = pool if isinstance(model, Posterior) else model.encode(pool)
    posterior = model if isinstance(model, Posterior) else model.posterior_
    rows = data.count(data.as_inputs(x))
    if n > rows:
        raise InputError(f"{n:,} rows were asked for, but the pool has {rows:,}.")
    size = 32 * _DRAWS * rows * math.prod(posterior.predictor.network.output_shape)
    budget.require(size, f"Choosing among {rows:,} rows", "Use a random sample of the pool.")
    with torch.no_grad():
        predictive = posterior.predictive(x, torch.float64)
        f = posterior.sample_means(x, _DRAWS, seed=seed)
        if not (f != f[0]).any():
            raise InputError(
                "The model has no doubt about its function. Use a method other than map."
            )
        if goal == "learn":
            return _choose(_Information(_signals(predictive, f)), f, n)
        if f.shape[2] > 1 or predictive.is_classification:
            raise InputError(f"The goal {goal!r} needs a single numeric target.")
        if not isinstance(model, Posterior):
            f = model.sample_encoded(x, _DRAWS, seed)
            if best is None and not model.fitted_.exposure:
                best = model.fitted_.range[goal == "maximize"]
        if best is None or not math.isfinite(best):
            raise InputError(f"The goal {goal!r} needs `best`, the best finite value so far.")
        sign = 1 if goal == "maximize" else -1
        return _choose(_Improvement(sign * (f[..., 0] - best)), f, n)


class _Information:
    """The draws, taken as a Gaussian process. `signals` ``(N, K, S)`` are in units of the noise.

    Measuring a row with signal ``s`` gains ``log(1 + |s|^2) / 2`` nats. That favours outliers,
    about which there is much to learn and little need to. So the gain is weighted by how much
    of the doubt about the whole pool lies along ``s`` (MacKay's mean marginal information gain).
    """

    def __init__(self, signals: Tensor) -> None:
        self.signals = signals
        # Each row counts once in the pool's doubt, however wild it is.
        sizes = signals.square().sum((1, 2), keepdim=True)
        pool = (signals / (sizes + sizes.median()).sqrt().clamp(min=1e-150)).flatten(0, 1)
        self.doubt = pool.T @ pool
        self.weighted = signals @ self.doubt

    def gains(self) -> Tensor:
        shared = (self.signals * self.weighted).sum(2)
        return (shared / (1 + self.signals.square().sum(2))).sum(1)

    def take(self, row: int) -> None:
        """Shrink the draws along the row's signal, as its measurement will, whatever its value."""
        for k in range(self.signals.shape[1]):
            signal = self.signals[row, k].clone()
            root = (1 + signal @ signal).sqrt()
            step = signal / (root * (1 + root))
            # With A = I - signal step^T, signals become signals A, and doubt becomes A doubt A.
            along = self.signals @ signal
            self.weighted -= along[..., None] * (self.doubt @ signal / root**2)
            self.weighted -= (self.weighted @ signal)[..., None] * step
            self.signals -= along[..., None] * step
            shrink = torch.eye(len(signal)).to(signal) - signal.outer(step)
            self.doubt = shrink @ self.doubt @ shrink


class _Improvement:
    """Expected improvement of a batch: in each draw, a row must also beat those already chosen."""

    def __init__(self, leads: Tensor) -> None:
        self.leads, self.bar = leads, leads.new_zeros(len(leads), 1)

    def gains(self) -> Tensor:
        leads = self.leads - self.bar
        expected = leads.clamp(min=0).mean(0)
        # Rows that lead in no draw are ranked by how near they come.
        return expected.where(expected > 0, leads.amax(0))

    def take(self, row: int) -> None:
        self.bar = self.bar.maximum(self.leads[:, row, None])


def _signals(predictive: Predictive, f: Tensor) -> Tensor:
    """Centred draws ``(N, K, S)``, scaled so that an observation has unit noise."""
    if predictive.is_classification:
        white = 2 * f.sqrt()  # the Fisher information is then 1
    else:
        # One level for all rows. A model of few rows calls its own misfit noise, and each row's
        # own level would steer away from where the error is.
        noise = predictive.aleatoric_std.reshape(f.shape[1:]).square().mean(0).sqrt()
        white = f / noise.clamp(min=1e-150)
    return ((white - white.mean(0)) / math.sqrt(len(f))).permute(1, 2, 0).contiguous()


def _choose(criterion: _Information | _Improvement, f: Tensor, n: int) -> np.ndarray:
    """Greedily, passing over near-duplicates of chosen rows while any other row is left."""
    shapes = torch.nn.functional.normalize((f - f.mean(0)).movedim(1, 0).flatten(1), eps=1e-150)
    free = torch.ones(len(shapes), dtype=torch.bool, device=f.device)
    fresh, chosen = free.clone(), []
    for _ in range(n):
        row = int(
            criterion.gains().masked_fill(~(fresh if fresh.any() else free), -math.inf).argmax()
        )
        chosen.append(row)
        criterion.take(row)
        fresh &= shapes @ shapes[row] < _ALIKE
        free[row] = fresh[row] = False
    return np.array(chosen)
