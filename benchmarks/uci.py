"""The nine UCI regression sets, their standard splits, and published results."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

FOLDERS = {
    "boston": "bostonHousing",
    "concrete": "concrete",
    "energy": "energy",
    "kin8nm": "kin8nm",
    "naval": "naval-propulsion-plant",
    "power": "power-plant",
    "protein": "protein-tertiary-structure",
    "wine": "wine-quality-red",
    "yacht": "yacht",
}
SMALL = ("boston", "concrete", "energy", "wine", "yacht")

# Mean test log-likelihoods. docs/benchmarks.md gives the sources.
_PUBLISHED = {
    "Graves VI": (-2.90, -3.39, -2.39, 0.90, 3.73, -2.89, -2.99, -0.98, -3.44),
    "PBP": (-2.57, -3.16, -2.04, 0.90, 3.73, -2.84, -2.97, -0.97, -1.63),
    "MC dropout": (-2.40, -2.93, -1.21, 1.14, 4.45, -2.80, -2.87, -0.93, -1.25),
    "deep ensemble": (-2.41, -3.06, -1.38, 1.20, 5.63, -2.79, -2.83, -0.94, -1.18),
    "NGBoost": (-2.43, -3.04, -0.60, 0.49, 5.34, -2.79, -2.81, -0.91, -0.20),
}
PUBLISHED = {method: dict(zip(FOLDERS, row, strict=True)) for method, row in _PUBLISHED.items()}
# The best that any source reports.
_BEST_LOG_LIKELIHOOD = (-2.27, -2.72, -0.53, 1.35, 7.31, -2.60, -2.47, -0.87, -0.10)
_BEST_RMSE = (2.62, 4.12, 0.42, 0.06, 0.0002, 3.19, 3.71, 0.61, 0.48)
BEST_LOG_LIKELIHOOD = dict(zip(FOLDERS, _BEST_LOG_LIKELIHOOD, strict=True))
BEST_RMSE = dict(zip(FOLDERS, _BEST_RMSE, strict=True))


class Split(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray

    def standardised(self) -> tuple["Split", float]:
        """The split in the training rows' standard units, and the target's scale; for peers."""
        spread = np.where(self.x.std(0) > 1e-12, self.x.std(0), 1)
        x, x_test = ((part - self.x.mean(0)) / spread for part in (self.x, self.x_test))
        y, y_test = ((part - self.y.mean()) / self.y.std() for part in (self.y, self.y_test))
        return Split(*(part.astype(np.float32) for part in (x, y, x_test, y_test))), self.y.std()


def splits(data: Path, name: str, count: int | None = None) -> Iterator[Split]:
    """The first `count` splits, in raw units: by default 20 of a small set and 5 of a large."""
    folder = data / "uci" / FOLDERS[name] / "data"

    def indices(file: str) -> np.ndarray:
        return np.loadtxt(folder / f"index_{file}.txt").astype(int)

    table = np.loadtxt(folder / "data.txt")
    x, y = table[:, indices("features")], table[:, indices("target")]
    for k in range(min(count or 20, 20 if name in SMALL else 5)):
        train, test = indices(f"train_{k}"), indices(f"test_{k}")
        yield Split(x[train], y[train], x[test], y[test])
