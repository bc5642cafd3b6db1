"""Several targets, each with a distribution of its own kind."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dubiety.model.distributions.observation import Numeric


@dataclass(frozen=True)
class Stacked(Numeric):
    """The `parts`, each of one target, side by side."""

    parts: tuple[Numeric, ...]

    @property
    def mean(self) -> Tensor:
        return self._each(lambda part, _: part.mean)

    @property
    def variance(self) -> Tensor:
        return self._each(lambda part, _: part.variance)

    @property
    def is_nonnegative(self) -> bool:
        return all(part.is_nonnegative for part in self.parts)

    @property
    def device(self) -> torch.device:
        return self.parts[0].device

    def exposed(self, exposure: Tensor) -> "Stacked":
        return Stacked(tuple(part.exposed(exposure) for part in self.parts))  # type: ignore[misc]

    def log_prob(self, y: Tensor) -> Tensor:
        return self._each(lambda part, own: part.log_prob(y[:, own]))

    def pooled_cdf(self, y: Tensor) -> Tensor:
        return self._each(lambda part, own: part.pooled_cdf(y[:, own]))

    def crps(self, y: Tensor) -> Tensor:
        return self._each(lambda part, own: part.crps(y[:, own]))

    def quantile(self, q: float) -> Tensor:
        return self._each(lambda part, _: part.quantile(q))

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        return self._each(lambda part, _: part.quantiles(levels))

    def moments(self) -> Tensor:
        return self._each(lambda part, _: part.moments())

    def sample(self, n: int, seed: list[int]) -> Tensor:
        return self._each(lambda part, own: part.sample(n, [*seed, own.stop]))

    def _each(self, function: Callable[[Numeric, slice], Tensor]) -> Tensor:
        return torch.cat([function(p, slice(t, t + 1)) for t, p in enumerate(self.parts)], -1)
