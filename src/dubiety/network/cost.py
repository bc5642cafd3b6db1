"""Estimates of a network's time and memory. They are rules, so that a seed fixes a result."""

from dataclasses import dataclass
from functools import cached_property

import torch

from dubiety.network.layout import Layout
from dubiety.network.paths import Compiled
from dubiety.network.trace import Structure
from dubiety.runtime import budget

# Activations that are held at once: usually, and at most. BatchNorm needs rows enough to estimate
# its statistics, so the usual size gives way to them.
_GRAPH_BYTES, _MOST_GRAPH_BYTES, _FEWEST_ROWS = 128 << 20, 1 << 30, 32
# On a CPU, the batched path wins where a draw has and computes fewer numbers than this.
_BATCHED_VALUES = 250_000


@dataclass(frozen=True)
class Cost:
    """Of a module with so many `weights`, of which those in `layout` are random."""

    structure: Structure
    layout: Layout
    weights: int
    dtype: torch.dtype
    device: torch.device
    compiled: Compiled | None

    @property
    def work_per_row(self) -> int:
        """Roughly the time that a row takes, in multiply-adds on the dense kernel."""
        if self.compiled:
            return self.weights
        return 4 * self.weights + 100 * self.structure.values_per_row

    @cached_property
    def values_per_row(self) -> int:
        """Roughly the numbers that a row's gradient holds: none from before the random weights."""
        total, widest = self.structure.values_per_row, self.structure.widest
        start = min(self.structure.before.get(name, 0) for name in self.layout.slots)
        return max(total - start, min(total, 3 * widest))

    def rows_at_once(self, stack: int) -> int:
        """How many rows to give `vjp`, so that memory stays bounded."""
        if self.compiled:
            return self.compiled.kernel.rows_at_once(stack)
        usual, most = self._values(_GRAPH_BYTES), self._values(_MOST_GRAPH_BYTES)
        size = self.values_per_row
        return max(2, usual // (stack * size), min(_FEWEST_ROWS, most // size))

    @property
    def rows_forward(self) -> int:
        """How many rows to give `forward`."""
        if self.compiled:
            return self.compiled.kernel.rows_at_once(1)
        return max(2, self._values(_GRAPH_BYTES) // (4 * self.structure.widest))

    def draws_at_once(self, rows: int, backward: bool = False) -> int:
        """How many draws a batched pass over so many `rows` should take."""
        size = self.structure.values_per_row if backward else 4 * self.structure.widest
        return max(1, self._values(_GRAPH_BYTES) // (size * rows))

    def can_keep(self, stack: int, rows: int) -> bool:
        """Whether every draw's activations can be kept for the backward pass."""
        return stack == 1 or stack * rows * self.values_per_row <= self._values(_MOST_GRAPH_BYTES)

    def batching_pays(self, stack: int, rows: int) -> bool:
        """Whether the batched path would be faster than the loop."""
        if self.device.type != "cpu":
            return stack > 1 or self.is_dense_on_gpu
        return stack >= 4 and self.layout.size + rows * self.values_per_row <= _BATCHED_VALUES

    @property
    def is_dense_on_gpu(self) -> bool:
        return self.device.type == "cuda" and bool(self.structure.dense)

    def _values(self, size: int) -> int:
        return budget.for_device(size, self.device) // self.dtype.itemsize
