"""Small fits of candidate likelihoods, along two indices of the rows."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor

from dubiety.data import Data
from dubiety.estimators.shape import optimiser
from dubiety.model.distributions import mixture
from dubiety.model.likelihoods import Likelihood, NegativeBinomial
from dubiety.model.likelihoods.mixture import FIRST_TAIL, Mixture

# Nats for each parameter: somewhat more than it gains by chance in a mixture, and up to three times
# that on few rows, where the indices are poor and their errors pass for a shape.
_PENALTY, _FEW_ROWS = 1.25, 400
_BULK = 6.0  # the first curve takes no row to lie further out than this
# Where several humps start: the residuals' quantiles, and their shares.
_STARTS = (((0.5, 0.12, 0.88), (0.4, 0.3, 0.3)), ((0.5, 0.002, 0.998), (0.9, 0.05, 0.05)))


@dataclass(frozen=True, eq=False)
class Trial:
    """A likelihood, fitted along the index."""

    likelihood: Any
    log_likelihood: float
    penalty: float
    f: np.ndarray
    h: np.ndarray
    residuals: np.ndarray

    def criterion(self) -> float:
        return self.log_likelihood - self.penalty

    @property
    def skew(self) -> float:
        return float(self.residuals.mean() - np.median(self.residuals))


@dataclass(frozen=True)
class Trials:
    """Fits of `rows`, whose outputs depend on nothing but their `index`."""

    rows: Data
    index: Tensor
    _encodings: dict[Any, tuple[Tensor, np.ndarray, np.ndarray]] = field(default_factory=dict)

    def of(self, rows: Tensor) -> "Trials":
        """Fits of just these rows."""
        return Trials(self.rows[rows], self.index[rows])

    def one_hump(self, likelihood: Mixture) -> Trial:
        y, z, smooth = self._encoded(likelihood)
        basis = self._basis.numpy()
        z, basis = z[smooth].clip(-_BULK, _BULK), basis if smooth.all() else basis[smooth]
        start = np.zeros((basis.shape[1], likelihood.width))
        start[:, 0] = np.linalg.solve(basis.T @ basis + np.eye(len(start)), z @ basis)
        scale = max(1e-3, math.sqrt(np.square(z - basis @ start[:, 0]).mean()))
        shares = y.numpy()[:, mixture.ATOMS :].mean(0).clip(1e-3, 1 - 1e-3)
        logits = np.log(shares / max(1e-3, 1 - shares.sum())).tolist()
        likelihood = replace(
            likelihood, locs=(0.0,), log_scales=(math.log(scale),), logits=(0.0, *logits)
        )
        return self._mixture(likelihood, start, scale)

    def humps(self, single: Trial) -> Trial:
        """The best of a few starts about the `single` hump."""
        likelihood, basis, found = single.likelihood, self._basis.numpy(), []
        scale = float(single.residuals.std().clip(1e-3, 1))
        for levels, shares in _STARTS:
            several = replace(
                likelihood,
                locs=tuple(
                    likelihood.locs[0] + np.quantile(single.residuals, levels, method="nearest")
                ),
                log_scales=(likelihood.log_scales[0] - 0.5,) * len(levels),
                logits=(*np.log(shares), *likelihood.logits[1:]),
                gain=1.0,
            )
            start = np.zeros((basis.shape[1], several.width))
            start[1:, : likelihood.width] = (basis.T @ single.f[0] / len(basis))[1:]
            found.append(self._mixture(several, start, scale))
        best = max(found, key=Trial.criterion)
        return replace(best, likelihood=replace(best.likelihood, gain=scale / 2))

    def counts(self) -> Trial:
        likelihood = NegativeBinomial()
        y, start = likelihood.encode(self._flat), np.zeros((self._basis.shape[1], 1))
        start[0] = likelihood.initial_outputs(y, 1).numpy()
        return self._optimised(likelihood, y, start, np.ones_like(start), [0.0])

    def _mixture(self, likelihood: Mixture, start: np.ndarray, scale: float) -> Trial:
        """Only the location is a curve. The scale and the logits are straight in the index."""
        count, atoms = len(likelihood.locs), len(likelihood.support.atoms)
        (y, z, smooth), units = self._encoded(likelihood), np.zeros_like(start)
        units[:, 0], units[1:4, 1], units[:3, 2 : 2 + atoms] = scale, 1, 2
        if count > 1:
            units[0, 3 + atoms : 2 + atoms + count], units[:2, 1 - count :] = 2 * scale, 2
            units[2, 3 + atoms : 2 + atoms + count] = scale  # the humps part as the noise grows
        trial = self._optimised(likelihood, y, start, units, [0.0] * count + [FIRST_TAIL])
        f, constant = trial.f, trial.f[0].mean(0)
        own = constant[2 + atoms :].reshape(3, -1) if count > 1 else np.zeros((3, 1))
        changes = {
            "locs": constant[0] + own[0],
            "log_scales": trial.h[0, :-1],
            "logits": np.append(own[2], constant[2 : 2 + atoms]),
        }
        sums: dict[str, Any] = {
            name: tuple((getattr(likelihood, name) + change).tolist())
            for name, change in changes.items()
        }
        moved = replace(likelihood, tail=float(trial.h[0, -1]), **sums)
        residuals = (z - f[0, :, 0] - likelihood.locs[0])[smooth]
        h = np.array([[0.0] * count + [moved.tail]])
        penalty = trial.penalty + (likelihood.transform.power != 1) * math.log(len(y))
        return Trial(moved, trial.log_likelihood, penalty, f - constant, h, residuals)

    def _optimised(
        self,
        likelihood: Likelihood,
        y: Tensor,
        start: np.ndarray,
        units: np.ndarray,
        h: list[float],
    ) -> Trial:
        """Maximise over `h`, and over the coefficients ``(P, O)`` whose `units` are not zero."""
        free, rows = units.T > 0, len(y)
        steps, coefficients = units.T[free], start.T.astype(np.float32)
        first, count, basis = coefficients[free], len(steps), self._single_basis
        density = optimiser.density(likelihood, y, self.rows.weight, len(free))

        def unpacked(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            coefficients[free] = first + steps * values[:count]
            return (coefficients @ basis)[None], values[None, count:].astype(np.float32)

        def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
            fit, prior, by_f, by_h = density(*unpacked(values))
            own = values[:count]  # they have a broad normal prior
            by_own = steps * np.vecdot(by_f[0, :, None], basis)[free] - own / 9
            gradient = np.concatenate([by_own, by_h[0]])
            return (fit + prior - own @ own / 18) / -rows, gradient / -rows

        values = optimiser.minimised(loss, np.append(np.zeros(count), h))
        outputs, levels = unpacked(values)
        fit = density(outputs, levels)[0] - values[:count] @ values[:count] / 18
        penalty = _PENALTY * (1 + min(2, _FEW_ROWS / rows)) * len(values)
        fit = -math.inf if math.isnan(fit) else float(fit)
        return Trial(
            likelihood, fit, penalty, outputs.mT.astype(float), levels.astype(float), values[:0]
        )

    def _encoded(self, likelihood: Mixture) -> tuple[Tensor, np.ndarray, np.ndarray]:
        """The targets, a z for each, and which are no atom. An open cell stands at its one edge."""
        key = (likelihood.transform, likelihood.support)
        if key not in self._encodings:
            y = likelihood.encode(self._flat)
            low, high, far = y.numpy()[:, mixture.LOW], y.numpy()[:, mixture.HIGH], mixture.FAR
            z = (np.where(low > -far, low, high) + np.where(high < far, high, low)) / 2
            smooth = y.numpy()[:, mixture.ATOMS :].sum(1) == 0
            self._encodings[key] = y, z, smooth if smooth.any() else ~smooth
        return self._encodings[key]

    @cached_property
    def _flat(self) -> Data:
        return replace(self.rows, y=self.rows.y[:, None])

    @cached_property
    def _single_basis(self) -> np.ndarray:
        return self._basis.float().numpy().T.copy()

    @cached_property
    def _basis(self) -> Tensor:
        """Orthogonal columns: a constant, a line in each index, then curves in the first."""
        index, noise = (normal_scores(column) for column in self.index.T)
        levels = np.linspace(0, 1, min(12, max(3, len(index) // 60)))[1:-1]
        bends = [(index - knot).clamp(min=0) for knot in np.quantile(index.numpy(), levels)]
        columns = [torch.ones_like(index), index, noise, index.square(), self.index[:, 0], *bends]
        q, r = torch.linalg.qr(torch.stack(columns, 1))
        return q * r.diagonal().where(r.diagonal().abs() > 1e-6, 0).sign() * math.sqrt(len(index))


def normal_scores(values: Tensor) -> Tensor:
    """The normal quantile of each value's rank. Ties share their mean rank."""
    _, places, counts = np.unique(values.numpy(), return_inverse=True, return_counts=True)
    return torch.from_numpy(special.ndtri((counts.cumsum() - counts / 2) / len(values))[places])
