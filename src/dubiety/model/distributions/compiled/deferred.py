"""Distributions of one target that keep the network's outputs, and use the kernels on them."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubiety.model.distributions import mixture
from dubiety.model.distributions.compiled import components, moments, quantiles, tails
from dubiety.model.distributions.compiled.components import Head
from dubiety.model.distributions.observation import Numeric
from dubiety.model.distributions.support import Support
from dubiety.model.distributions.transform import Transform
from dubiety.runtime.vectormath import f32

_NO_SERIES, _NO_ATOMS = np.zeros((0, 0), f32), np.zeros(0)
_NORMAL_TAIL = 1e-6  # at which Johnson's distribution is the normal, in single precision


def applies(f: Tensor, h: Tensor) -> bool:
    """Whether the kernels can stand in for torch on these outputs and hyperparameters."""
    if torch.compiler.is_compiling() or f.requires_grad or h.requires_grad:
        return False
    return f.is_cpu and f.dtype == h.dtype == torch.float32


@dataclass(frozen=True)
class Deferred(Numeric):
    """What `build` makes of outputs `f` ``(S, N, O)``. It is called only if no kernel will do.

    `levels` ``(S, K)`` are added to the log scales of `head`.
    """

    build: Callable[[Tensor], Any]
    f: Tensor
    head: Head
    levels: np.ndarray

    @cached_property
    def plain(self) -> Numeric:
        return self._plain(slice(None))

    @property
    def mean(self) -> Tensor:
        return self.plain.mean

    @property
    def variance(self) -> Tensor:
        return self.plain.variance

    def log_prob(self, y: Tensor) -> Tensor:
        return self.plain.log_prob(y)

    def pooled_cdf(self, y: Tensor) -> Tensor:
        return self.plain.pooled_cdf(y)

    def crps(self, y: Tensor) -> Tensor:
        return self.plain.crps(y)

    def sample(self, n: int, seed: list[int]) -> Tensor:
        return self.plain.sample(n, seed)

    def quantile(self, q: float) -> Tensor:
        return self.quantiles([q])[0]

    def moments(self) -> Tensor:
        return self._completed(self._moments(), lambda family: family.moments())

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        return self._completed(self._quantiles(levels), lambda family: family.quantiles(levels))

    @abstractmethod
    def _moments(self) -> np.ndarray: ...

    @abstractmethod
    def _quantiles(self, levels: Sequence[float]) -> np.ndarray: ...

    def _plain(self, rows: Tensor | slice) -> Numeric:
        family: Numeric = self.build(self.f[:, rows])
        return family

    def _completed(self, found: np.ndarray, exact: Callable[[Numeric], Tensor]) -> Tensor:
        """`found` ``(R, N)`` as ``(R, N, 1)``. Rows beyond single precision come from torch."""
        result = torch.from_numpy(found[..., None])
        if not (finite := np.isfinite(found)).all():
            rows = torch.from_numpy(np.flatnonzero(~finite.all(0)))
            result[:, rows] = exact(self._plain(rows))
        return result

    def _parts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return components.of(self.f.numpy().transpose(0, 2, 1), self.levels, self.head)

    def _solved(
        self, levels: Sequence[float], tail: np.ndarray, series: np.ndarray, atoms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        return quantiles.solve((*self._parts(), tail.astype(f32), series), atoms, levels)


@dataclass(frozen=True)
class DeferredLocationScale(Deferred):
    """A `LocationScale` in the units ``shift + unit * z``. `df` is ``(S,)``, or `None`."""

    df: np.ndarray | None
    shift: float
    unit: float

    def exposed(self, exposure: Tensor) -> Any:
        return self.plain.exposed(exposure)

    def _moments(self) -> np.ndarray:
        (loc, scale, _), df = self._parts(), self.df
        inflation = np.ones(len(loc)) if df is None else df / (df - 2)
        return moments.of_location_scale(loc, scale, inflation, self.shift, self.unit)

    def _quantiles(self, levels: Sequence[float]) -> np.ndarray:
        if self.df is None:
            tail, series = np.full(len(self.levels), _NORMAL_TAIL), _NO_SERIES
        else:
            tail, series = self.df, _student_series(self.df.tobytes())
        return self.shift + self.unit * self._solved(levels, tail, series, _NO_ATOMS)[0]


@dataclass(frozen=True)
class Scales:
    """A `Transform` and a `Support`, with what the kernels take of them."""

    transform: Transform
    support: Support

    @cached_property
    def are_compiled(self) -> bool:
        """Whether the kernels have this power, and any bounds lie on any grid."""
        support = self.support
        bounds = torch.tensor([support.low, support.high], dtype=torch.float64, device="cpu")
        return self.transform.power in moments.POWERS and support.rounded(bounds).equal(bounds)

    @cached_property
    def numbers(self) -> moments.Scale:
        return moments.Scale.of(self.transform, self.support)

    @cached_property
    def atoms(self) -> np.ndarray:
        return np.array(self.support.atoms, float)

    @cached_property
    def latent_atoms(self) -> np.ndarray:
        return self.transform.inward(torch.from_numpy(self.atoms)).numpy()


@dataclass(frozen=True)
class DeferredMixed(Deferred):
    """A `Mixed`, whose `tail` is ``(S,)``. Any `exposure` is ``(N, 1)``."""

    tail: np.ndarray
    scales: Scales
    saturation: float | None
    reference: float
    exposure: Tensor | None = None

    @property
    def is_nonnegative(self) -> bool:
        return self.scales.support.low >= 0

    def exposed(self, exposure: Tensor) -> Any:
        if self.exposure is not None or exposure.requires_grad:
            return self.plain.exposed(exposure)
        return replace(self, exposure=exposure)

    def _plain(self, rows: Tensor | slice) -> Any:
        family = super()._plain(rows)
        return family if self.exposure is None else family.exposed(self.exposure[rows])

    def _parts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        loc, scale, shares = super()._parts()
        if self.exposure is not None and self.saturation is not None:
            share = self._thinned[0]
            shares *= share.astype(f32)
            shares[:, loc.shape[1] + self.scales.support.atoms.index(0)] += (1 - share).astype(f32)
        return loc, scale, shares

    def _moments(self) -> np.ndarray:
        scales = self.scales
        found = moments.of_mixture(
            self._parts(), self.tail.astype(f32), scales.atoms, scales.numbers
        )
        return found if self.exposure is None else found * self._thinned[1] ** [[1], [2], [2]]

    def _quantiles(self, levels: Sequence[float]) -> np.ndarray:
        scales = self.scales
        z, chosen = self._solved(levels, self.tail, _NO_SERIES, scales.latent_atoms)
        found = scales.support.nearest(scales.transform.outward(torch.from_numpy(z))).numpy()
        if len(scales.atoms):
            found = np.where(chosen < 0, found, scales.atoms[chosen])
        return found if self.exposure is None else found * self._thinned[1]

    @cached_property
    def _thinned(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's `mixture.thinning`, and the multiplier of its target."""
        assert self.exposure is not None
        relative = self.exposure[:, 0] / self.reference
        share = mixture.thinning(relative, self.saturation)
        return share.numpy(), (relative / share).numpy()


@lru_cache(maxsize=8)
def _student_series(df: bytes) -> np.ndarray:
    return tails.student_series(np.frombuffer(df))
