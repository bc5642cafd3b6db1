"""The values that a numeric target can take: a grid, bounds, and single values with a mass."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

# A grid whose step is not 1 counts only if at most this many steps span the central 90% of the
# targets. A finer one is just their number of decimals.
_COARSE = 64
# A mass needs this many rows, and so many times the count of any of its neighbours.
_FEWEST, _TIMES = 5, 4
# It also needs this share of the rows: at an end of the range, and within it.
_END_SHARE, _INNER_SHARE, _MOST_ATOMS = 0.005, 0.03, 4
# A grid ends where its counts would have put this many rows in the next cell.
_MISSED = 8
_SLACK = 1e-4  # of a step, within which a value is on the grid


@dataclass(frozen=True)
class Support:
    """Multiples of `step` from `origin`, or any number if it is 0, between `low` and `high`.

    `atoms` are values that are far more common than their neighbours.
    """

    step: float = 0.0
    origin: float = 0.0
    low: float = -math.inf
    high: float = math.inf
    atoms: tuple[float, ...] = ()

    @classmethod
    def of(cls, y: np.ndarray, gridded: bool = True) -> "Support":
        """What the targets ``(N,)`` show by their repeats. `gridded` allows a grid."""
        values, counts = np.unique(y, return_counts=True)
        if len(values) < 2:
            return cls()
        step, atoms = grid_step(y) if gridded else 0.0, _atoms(counts)
        low, high = 0 in atoms, len(values) - 1 in atoms
        if step:
            from_one = values[0] == step == 1 and counts[0] >= _FEWEST
            low = low or values[0] == 0 or from_one or _ends(values, counts, step)
            high = high or _ends(-values[::-1], counts[::-1], step)
        grid = cls(step, float(values[0]) + 0.0 if step else 0.0)
        values = grid.nearest(torch.from_numpy(values)).numpy() + 0.0  # no minus zero
        return replace(
            grid,
            low=float(values[0]) if low else -math.inf,
            high=float(values[-1]) if high else math.inf,
            atoms=tuple(values[sorted(atoms)].tolist()),
        )

    def nearest(self, y: Tensor) -> Tensor:
        """The value that a latent `y` is seen as."""
        return self.rounded(y).clamp(self.low, self.high)

    def rounded(self, y: Tensor) -> Tensor:
        """The nearest value of any grid, whatever the bounds."""
        return self.value(self.place(y).round()) if self.step else y

    def place(self, y: Tensor) -> Tensor:
        """`y` in steps from the origin."""
        return (y - self.origin) / self.step

    def value(self, place: Tensor) -> Tensor:
        """The inverse of `place`. A decimal step gives the numbers that people write."""
        y = self.origin + self.step * place
        return y if self.step % 1 == 0 else y.round(decimals=9 - math.floor(math.log10(self.step)))

    def above(self, y: Tensor) -> Tensor:
        """The latent value up to which what is seen is at most `y`."""
        y = self.value((self.place(y) + _SLACK).floor()) if self.step else y
        edge = (y + self.step / 2).masked_fill(y >= self.high, math.inf)
        return edge.masked_fill(y < self.low, -math.inf)

    def below(self, y: Tensor) -> Tensor:
        """The latent value from which what is seen is at least `y`."""
        y = self.value((self.place(y) - _SLACK).ceil()) if self.step else y
        edge = (y - self.step / 2).masked_fill(y <= self.low, -math.inf)
        return edge.masked_fill(y > self.high, math.inf)

    def describe(self) -> list[str]:
        phrases = []
        if self.step:
            whole = self.step == 1 and self.origin % 1 == 0
            phrases.append("whole numbers" if whole else f"steps of {self.step:g}")
        if self.low > -math.inf:
            phrases.append(f"at least {self.low:g}")
        if self.high < math.inf:
            phrases.append(f"at most {self.high:g}")
        if self.atoms:
            phrases.append("a mass at " + " and ".join(f"{atom:g}" for atom in self.atoms))
        return phrases


def grid_step(y: np.ndarray) -> float:
    """That of `coarse_step`; or else 1 for whole numbers."""
    return coarse_step(y) or float((y == y.round()).all() and np.abs(y).max() < 2**50)


def coarse_step(y: np.ndarray) -> float:
    """The step of a coarse grid that holds all of `y`, or 0."""
    values = np.unique(y)
    if len(values) < 2:
        return 0.0
    gaps = np.diff(values)
    # With few distinct values, any step that fits is a coincidence, unless each is well repeated.
    repeated = len(y) >= 3 * len(values) and (len(values) > 3 or len(y) >= 20)
    if repeated and np.ptp(values) < 1e6 * gaps.min():
        for parts in range(1, 11):
            places = np.append(0, np.round(gaps / gaps.min() * parts).cumsum())
            step = np.ptp(values) / places[-1]
            if np.abs(values[0] + step * places - values).max() < 1e-3 * step:
                low, high = np.quantile(y[y != np.median(y)], [0.05, 0.95])
                if high - low <= _COARSE * step:
                    return float(f"{step:.6g}") if _is_decimal(step) else float(step)
                break
    return 0.0


def _is_decimal(step: float) -> bool:
    return abs(float(f"{step:.3g}") / step - 1) < 1e-6


def _atoms(counts: np.ndarray) -> list[int]:
    """The places of the values that are far more common than the few to each side."""
    padded = np.pad(counts, 3)
    nearby = np.max([padded[k : k + len(counts)] for k in (0, 1, 2, 4, 5, 6)], 0)
    shares = np.full(len(counts), _INNER_SHARE)
    shares[[0, -1]] = _END_SHARE
    found = np.flatnonzero(
        counts >= np.maximum(_TIMES * nearby, (shares * counts.sum()).clip(_FEWEST))
    )
    return list(found[np.argsort(-counts[found], kind="stable")][:_MOST_ATOMS].tolist())


def _ends(values: np.ndarray, counts: np.ndarray, step: float) -> bool:
    """Whether a grid plainly stops at the first of the rising `values`."""
    following = counts[1] if values[1] - values[0] < 1.5 * step else 0
    return bool(counts[0] * min(1, counts[0] / max(1, following)) >= _MISSED)
