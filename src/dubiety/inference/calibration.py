"""Measuring, on rows that a fit has not seen, how far its predictions need correcting.

The outputs ``f`` of the draws become ``(c + spread * (f - c)) / temperature``, where ``c`` is
their mean, and the noise's scale is multiplied by ``noise``. The three factors maximise the log
score of the unseen rows, under a weak prior that holds them at 1.

A posterior takes part by defining `Posterior._draws_at`; see there.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, astuple, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from dubiety.data import Data
from dubiety.errors import require_positive
from dubiety.model.distributions.observation import Choices
from dubiety.model.likelihoods import Likelihood
from dubiety.model.likelihoods.base import differentiate, weighted

_REACH = 7.0  # the most that a factor's logarithm can be
# Nats a row by which the draws may score below their mean alone, before their spread is cut.
_TIE = 1e-3


@dataclass(frozen=True)
class Calibration:
    """Corrections to a posterior's predictions. At 1, a factor changes nothing.

    Args:
        spread: Multiplies the draws' deviations from their mean, in the network's outputs.
        temperature: Divides logits.
        noise: Multiplies the scale of the noise.
    """

    spread: float = 1.0
    temperature: float = 1.0
    noise: float = 1.0

    def __post_init__(self) -> None:
        if self.spread != 0:
            require_positive("spread", self.spread)
        require_positive("temperature", self.temperature)
        require_positive("noise", self.noise)

    def outputs(self, f: Tensor, centre: Tensor | None = None) -> Tensor:
        """Corrected outputs ``(S, N, O)``. Their `centre` ``(N, O)`` is by default their mean."""
        if self.spread != 1:
            f = (f.mean(0) if centre is None else centre.to(f)).lerp(f, self.spread)
        return f if self.temperature == 1 else f / self.temperature

    def hyperparameters(self, likelihood: Likelihood, h: Tensor) -> Tensor:
        """Corrected hyperparameters ``(S, H)``."""
        return h if self.noise == 1 else h + math.log(self.noise) * _levels(likelihood, h)

    def __str__(self) -> str:
        changed = [
            f"{name} times {value:.2f}" for name, value in asdict(self).items() if value != 1
        ]
        return ", ".join(changed) or "none needed"


@dataclass(frozen=True)
class Unseen:
    """Uncorrected draws `f` ``(S, N, O)`` and `h` ``(S, H)`` at `rows` in the model's units.

    The draws count equally, unless each row has normalised `log_weights` ``(S, N)`` for them.
    """

    f: Tensor
    h: Tensor
    rows: Data
    log_weights: Tensor | None = None

    @cached_property
    def centre(self) -> Tensor:
        if self.log_weights is None:
            return self.f.mean(0)
        return (self.log_weights.exp()[..., None] * self.f).sum(0)

    def collapsed(self) -> "Unseen":
        """The draws' mean, as the only one."""
        return Unseen(self.centre[None], self.h.mean(0, keepdim=True), self.rows)

    def scores(self, likelihood: Likelihood, spread: Any, temperature: Any, noise: Any) -> Tensor:
        """Each row's weighted log predictive density ``(N,)``. Factors may be tensors."""
        f = self.f if len(self.f) == 1 else self.centre.lerp(self.f, spread)
        h = self.h + torch.as_tensor(noise).log() * _levels(likelihood, self.h)
        if (
            self.log_weights is None
            and self.rows.y.shape[1] > 1
            and isinstance(given := likelihood.given(f / temperature, h), Choices)
        ):
            # Each label is mixed in turn: a few draws cannot estimate the chance of many at once.
            labels = given.log_prob(self.rows.y).logsumexp(0) - math.log(len(f))
            return weighted(labels[None], self.rows.weight)[0].sum(1, dtype=torch.float64)
        each = likelihood.log_prob(f / temperature, self.rows.y, h)
        each = each + (-math.log(len(f)) if self.log_weights is None else self.log_weights)
        return weighted(each.logsumexp(0)[None], self.rows.weight)[0].double()

    def score(self, likelihood: Likelihood, spread: Any, temperature: Any, noise: Any) -> Tensor:
        """The sum of `scores`."""
        return self.scores(likelihood, spread, temperature, noise).sum()


def adjustable(likelihood: Likelihood, h: Tensor) -> list[str]:
    """The factors that mean something for this likelihood, and that the user has left open."""
    stated = getattr(likelihood, "noise_prior", None) is not None
    applies = {
        "spread": likelihood.is_identifiable,
        "temperature": likelihood.has_classes,
        "noise": likelihood.noise_levels(h).numel() > 0 and not stated,
    }
    return [name for name, holds in applies.items() if holds]


def scores(likelihood: Likelihood, unseen: Sequence[Unseen], calibration: Calibration) -> Tensor:
    """Each row's weighted log predictive density ``(N,)``, in the model's units."""
    factors = unseen[0].f.new_tensor(astuple(calibration))
    return torch.cat([part.scores(likelihood, *factors) for part in unseen])


def score(likelihood: Likelihood, unseen: Sequence[Unseen], calibration: Calibration) -> float:
    """The weighted mean of a row's log predictive density."""
    total = float(scores(likelihood, unseen, calibration).sum())
    return total / sum(total_weight(part.rows) for part in unseen)


def total_weight(rows: Data) -> float:
    return len(rows) if rows.weight is None else float(rows.weight.sum())


def measure(
    likelihood: Likelihood,
    unseen: Sequence[Unseen],
    free: Iterable[str] = ("spread", "temperature", "noise"),
    start: Calibration | None = None,
    prior_std: float = 1.0,
    widening: bool = False,
) -> Calibration:
    """The best values of the `free` factors that are `adjustable`. The rest are as in `start`.

    Each one's logarithm has a normal prior about zero, with `prior_std`. If `widening`, none is
    below 1.
    """
    start, like = start or Calibration(), unseen[0].f
    names = [name for name in adjustable(likelihood, unseen[0].h) if name in free]
    if len(like) == 1 and "spread" in names:
        names.remove("spread")
    if not names:
        return start
    rows = sum(len(part.rows) for part in unseen)
    fixed = {name: like.new_tensor(value) for name, value in asdict(start).items()}

    def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = 0.5 * float(logs @ logs) / prior_std**2, logs / prior_std**2
        for part in unseen:

            def total(at: Tensor, part: Unseen = part) -> Tensor:
                nonlocal value
                factors = fixed | dict(zip(names, at.exp(), strict=True))
                found = part.score(likelihood, **factors)
                value -= float(found.detach())
                return found

            slope = slope - differentiate(total, like.new_tensor(logs))[0].numpy(force=True)
        return value / rows, slope / rows

    best = optimize.minimize(
        loss,
        np.zeros(len(names)),
        jac=True,
        method="L-BFGS-B",
        bounds=[(0 if widening else -_REACH, _REACH)] * len(names),
        options={"ftol": 1e-6, "gtol": 0.1 / rows, "maxfun": 40},
    )
    return replace(start, **dict(zip(names, np.exp(best.x).tolist(), strict=True)))


def if_better(likelihood: Likelihood, unseen: Sequence[Unseen], found: Calibration) -> Calibration:
    """`found` if it gains more than a nat, which Akaike's criterion charges; else no correction."""
    gains = scores(likelihood, unseen, found) - scores(likelihood, unseen, Calibration())
    return found if gains.sum() > 1 else Calibration()


def validated(likelihood: Likelihood, unseen: Sequence[Unseen]) -> Calibration:
    """As `measure`, and no worse on these rows than the draws' mean with its best temperature."""
    best = measure(likelihood, unseen)
    if len(unseen[0].f) == 1 or not likelihood.is_identifiable:
        return best
    point = [part.collapsed() for part in unseen]
    scaled = measure(likelihood, point)
    least = score(likelihood, point, scaled) - _TIE
    for _ in range(8):
        if score(likelihood, unseen, best) >= least:
            return best
        narrower = replace(best, spread=best.spread / 2)
        best = measure(likelihood, unseen, ("temperature", "noise"), narrower)
    return replace(scaled, spread=0.0)


def _levels(likelihood: Likelihood, h: Tensor) -> Tensor:
    """Ones ``(1, H)`` at the logs of the noise's scale, and otherwise zeros."""
    mask = torch.zeros_like(h[:1])
    likelihood.noise_levels(mask).fill_(1)
    return mask
