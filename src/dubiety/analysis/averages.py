"""Averages over scored rows, which may have weights and may not be independent."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import stats

# One-sided chances of wrongly claiming a gain, and of wrongly finding a fault. A model meets a
# dozen checks for faults, so each is strict.
CLAIM, FAULT = 0.025, 0.002
# With fewer clusters a t-test could show nothing, so it is made as if for these, and is rough.
FEW_CLUSTERS = 5


@dataclass(frozen=True)
class Estimate:
    """An average, its standard error, and that error's degrees of freedom."""

    mean: float
    error: float
    df: float

    def exceeds_zero(self, chance: float) -> bool:
        """Whether a one-sided t-test says so, with this `chance` of a false alarm."""
        return bool(self.mean == math.inf or self.mean > stats.t.isf(chance, self.df) * self.error)

    def __neg__(self) -> "Estimate":
        return Estimate(-self.mean, self.error, self.df)

    def __abs__(self) -> "Estimate":
        return -self if self.mean < 0 else self


@dataclass(frozen=True)
class Averages:
    """Rows with a relative `weight`. Those in one `cluster` may have related errors."""

    weight: np.ndarray
    cluster: np.ndarray | None = None

    @cached_property
    def shares(self) -> np.ndarray:
        return np.asarray(self.weight / self.weight.sum())

    @property
    def effective_rows(self) -> float:
        """How many rows of equal weight would be as precise (Kish 1965)."""
        return float(1 / np.square(self.shares).sum())

    def __getitem__(self, rows: np.ndarray) -> "Averages":
        return Averages(self.weight[rows], None if self.cluster is None else self.cluster[rows])

    def mean(self, values: np.ndarray) -> float:
        return float(self.shares @ values)

    def estimate(self, values: np.ndarray, spread: np.ndarray | None = None) -> Estimate:
        """The mean, with the larger of its plain and its cluster-robust standard error.

        Give the differences of two models' scores to get their paired standard error. If each
        value is known to have the standard deviation `spread`, that sets a floor on the error.
        """
        if not np.isfinite(values).all():
            with np.errstate(invalid="ignore"):
                return Estimate(self.mean(values), math.nan, 1)
        mean = self.mean(values)
        terms = self.shares * (values - mean)
        error, count = _error(terms), len(terms)
        if self.cluster is not None:
            sums = np.bincount(np.unique(self.cluster, return_inverse=True)[1], terms)
            error, count = max(error, _error(sums)), max(len(sums), FEW_CLUSTERS)
        if spread is not None:
            error = max(error, _error(self.shares * spread))
        return Estimate(mean, error, max(1, count - 1))

    def chance_of_so_few(self, hits: np.ndarray, expected: float) -> float:
        """The p-value of so low a share of `hits`, each from 0 to 1, by a binomial test.

        It is made on as many independent rows as these are worth (Korn and Graubard 1998).
        """
        found, plain = self.estimate(hits), Averages(self.weight).estimate(hits)
        rows = self.effective_rows * ((plain.error / found.error) ** 2 if plain.error else 1)
        if (share := max(0.0, found.mean)) >= 1:
            return 1.0
        return float(stats.beta.sf(expected, rows * share + 1, rows * (1 - share)))


def _error(terms: np.ndarray) -> float:
    return math.hypot(*terms.tolist()) * math.sqrt(len(terms) / max(1, len(terms) - 1))
