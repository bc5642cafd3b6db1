"""Small fits of candidate likelihoods, along two indices of the rows."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from scipy import optimize, special, stats
from torch import Tensor

from dubiety.data import Data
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
    f: Tensor
    h: Tensor
    residuals: Tensor

    def criterion(self) -> float:
        return self.log_likelihood - self.penalty

    @property
    def skew(self) -> float:
        return float(self.residuals.mean() - self.residuals.median())


@dataclass(frozen=True)
class Trials:
    """Fits of `rows`, whose outputs depend on nothing but their `index`."""

    rows: Data
    index: Tensor

    def of(self, rows: Tensor) -> "Trials":
        """Fits of just these rows."""
        return Trials(self.rows[rows], self.index[rows])

    def one_hump(self, likelihood: Mixture) -> Trial:
        y = likelihood.encode(self._flat)
        z, smooth = self._latent(likelihood, y)
        z = z.clamp(-_BULK, _BULK)
        start = torch.zeros(self._basis.shape[1], likelihood.width, dtype=torch.float64)
        gram = self._basis[smooth].T @ self._basis[smooth] + torch.eye(len(start))
        start[:, 0] = torch.linalg.solve(gram, self._basis[smooth].T @ z[smooth])
        scale = float(
            (z - self._basis @ start[:, 0])[smooth].square().mean().sqrt().clamp(min=1e-3)
        )
        shares = y[:, mixture.ATOMS :].mean(0).clamp(1e-3, 1 - 1e-3)
        logits = (shares / (1 - shares.sum()).clamp(min=1e-3)).log().tolist()
        likelihood = replace(
            likelihood, locs=(0.0,), log_scales=(math.log(scale),), logits=(0.0, *logits)
        )
        return self._mixture(likelihood, y, start, scale)

    def humps(self, single: Trial) -> Trial:
        """The best of a few starts about the `single` hump."""
        likelihood = single.likelihood
        y, found = likelihood.encode(self._flat), []
        scale = float(single.residuals.std(correction=0).clamp(1e-3, 1))
        for levels, shares in _STARTS:
            several = replace(
                likelihood,
                locs=tuple(
                    likelihood.locs[0]
                    + np.quantile(single.residuals.numpy(), levels, method="nearest")
                ),
                log_scales=(likelihood.log_scales[0] - 0.5,) * len(levels),
                logits=(*np.log(shares), *likelihood.logits[1:]),
                gain=1.0,
            )
            start = torch.zeros(self._basis.shape[1], several.width, dtype=torch.float64)
            start[1:, : likelihood.width] = (self._basis.T @ single.f[0] / len(y))[1:]
            found.append(self._mixture(several, y, start, scale))
        best = max(found, key=Trial.criterion)
        return replace(best, likelihood=replace(best.likelihood, gain=scale / 2))

    def counts(self) -> Trial:
        likelihood = NegativeBinomial()
        y, start = likelihood.encode(self._flat), torch.zeros_like(self._basis[:1].T)
        start[0] = likelihood.initial_outputs(y, 1)
        return self._optimised(
            likelihood, y, start, torch.ones_like(start), torch.zeros(1, 1).double()
        )

    def _mixture(self, likelihood: Mixture, y: Tensor, start: Tensor, scale: float) -> Trial:
        """Only the location is a curve. The scale and the logits are straight in the index."""
        count, atoms = len(likelihood.locs), len(likelihood.support.atoms)
        units = torch.zeros_like(start)
        units[:, 0], units[1:4, 1], units[:3, 2 : 2 + atoms] = scale, 1, 2
        if count > 1:
            units[0, 3 + atoms : 2 + atoms + count], units[:2, 1 - count :] = 2 * scale, 2
            units[2, 3 + atoms : 2 + atoms + count] = scale  # the humps part as the noise grows
        h = torch.tensor([[0.0] * count + [FIRST_TAIL]], dtype=torch.float64)
        trial = self._optimised(likelihood, y, start, units, h)
        f, constant = trial.f, trial.f[0].mean(0)
        own = constant[2 + atoms :].view(3, -1) if count > 1 else torch.zeros(3, 1).double()
        changes = {
            "locs": constant[0] + own[0],
            "log_scales": trial.h[0, :-1],
            "logits": torch.cat([own[2], constant[2 : 2 + atoms]]),
        }
        sums: dict[str, Any] = {
            name: tuple((f.new_tensor(getattr(likelihood, name)) + change).tolist())
            for name, change in changes.items()
        }
        moved = replace(likelihood, tail=float(trial.h[0, -1]), **sums)
        z, smooth = self._latent(likelihood, y)
        residuals = (z - f[0, :, 0] - likelihood.locs[0])[smooth]
        h = torch.cat([0 * trial.h[:, :-1], trial.h[:, -1:]], 1)
        penalty = trial.penalty + (likelihood.transform.power != 1) * math.log(len(y))
        return Trial(moved, trial.log_likelihood, penalty, f - constant, h, residuals)

    def _optimised(
        self, likelihood: Likelihood, y: Tensor, start: Tensor, units: Tensor, h: Tensor
    ) -> Trial:
        """Maximise over `h`, and over the coefficients ``(P, O)`` whose `units` are not zero."""
        free, rows = units.numpy() > 0, len(y)
        basis = self._basis.float().numpy().T.copy()
        steps, first = units.numpy()[free], start.numpy()
        single, weight = y.float().T.contiguous().T, self._weight

        def unpacked(values: np.ndarray) -> tuple[Tensor, Tensor]:
            coefficients = first.copy()
            coefficients[free] += steps * values[: len(steps)]
            f = torch.from_numpy(coefficients.T.astype(np.float32) @ basis).T[None]
            return f, torch.from_numpy(values[None, len(steps) :].astype(np.float32))

        def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
            f, h = unpacked(values)
            value, by_f, by_h = likelihood.value_and_gradient(f, single, h, weight)
            own, by_h = values[: len(steps)], by_h + likelihood.prior_gradient(h)
            by_own = steps * (basis @ by_f[0].numpy())[free] - own / 9  # a broad normal prior
            total = float(value) + float(likelihood.log_prior(h)) - own @ own / 18
            return -total / rows, -np.append(by_own, by_h[0].numpy()) / rows

        values = np.append(np.zeros(len(steps)), h[0].numpy())
        options = {"maxiter": 40, "ftol": 1e-5}
        found = optimize.minimize(loss, values, jac=True, method="L-BFGS-B", options=options)
        f, h = (part.double() for part in unpacked(found.x))
        fit = np.nan_to_num(-found.fun * rows - float(likelihood.log_prior(h)), nan=-math.inf)
        return Trial(
            likelihood, fit, _PENALTY * (1 + min(2, _FEW_ROWS / rows)) * len(values), f, h, y[:0, 0]
        )

    def _latent(self, likelihood: Mixture, y: Tensor) -> tuple[Tensor, Tensor]:
        """A z for each row, and which rows are no atom. An open cell stands at its one edge."""
        low, high = y[:, mixture.LOW], y[:, mixture.HIGH]
        z = (low.where(low > -mixture.FAR, high) + high.where(high < mixture.FAR, low)) / 2
        smooth = y[:, mixture.ATOMS :].sum(1) == 0
        return z, smooth if smooth.any() else ~smooth

    @cached_property
    def _flat(self) -> Data:
        return replace(self.rows, y=self.rows.y[:, None])

    @cached_property
    def _weight(self) -> Tensor | None:
        weight = self.rows.weight
        return None if weight is None else weight.float()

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
    return torch.from_numpy(special.ndtri((stats.rankdata(values.numpy()) - 0.5) / len(values)))
