"""The first layer for inputs that are mostly zero, such as one-hot columns.

Here units lie in the vector lanes, and each row visits only its nonzero inputs. They come as
compressed rows: ``(starts, columns, values)``. A *table* is the layer's matrix transposed, with
one more line for the current row. Sums run in the dense path's order, and give the same bits.
"""

from typing import Any

import numba
import numpy as np

from dubiety.network.compiled import simd
from dubiety.network.compiled.simd import TILE, address, uncounted
from dubiety.runtime.jit import cached

_ops = simd.operations(simd.HOST)
gather, scatter = _ops.gather, _ops.scatter


@cached()
def compress(x: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The compressed rows of `x`, or empty arrays if it has more than `most` nonzeros."""
    starts, columns = np.zeros(len(x) + 1, np.int64), np.empty(most + x.shape[1], np.int64)
    values, count = np.empty(len(columns), x.dtype), 0
    for r in range(len(x)):
        for k in range(x.shape[1]):
            columns[count], values[count] = k, x[r, k]
            count += x[r, k] != 0
        if count > most:
            return starts[:0], columns[:0], values[:0]
        starts[r + 1] = count
    return starts, columns, values


@numba.njit(inline="always")
def _arguments(table: Any, compressed: Any, row: int) -> Any:
    starts, columns, values = compressed
    entries = (address(columns, starts[row]), address(values, starts[row]))
    sizes = (starts[row + 1] - starts[row], table.shape[1])
    return (address(table[-1], 0), address(table, 0), *entries, *sizes)


@uncounted
def load(table: Any, weights: Any, units: int) -> None:
    depth = len(table) - 1
    for k in range(depth):
        for j in range(units):
            table[k, j] = weights[j * depth + k]


@uncounted
def unload(table: Any, gradient: Any, units: int) -> None:
    depth = len(table) - 1
    for k in range(depth):
        for j in range(units):
            gradient[j * depth + k] = table[k, j]


@uncounted
def forward(
    table: Any, compressed: Any, first: int, rows: int, bias: Any, rectify: bool, slab: Any
) -> None:
    """Fill `slab` for the tile that starts at row `first`."""
    line, units = table[-1], len(slab) // TILE
    if rows < TILE:
        slab[:] = 0
    for r in range(rows):
        for j in range(units):
            line[j] = bias[j]
        gather(line[0], _arguments(table, compressed, first + r))
        for j in range(units):
            slab[j * TILE + r] = line[j]
    if rectify:
        for i in range(len(slab)):
            slab[i] = slab.dtype.type(0) if slab[i] <= 0 else slab[i]


@uncounted
def backward(table: Any, compressed: Any, first: int, rows: int, slab: Any, units: int) -> None:
    """Add to `table` the gradient from the tile whose output gradients are in `slab`."""
    line = table[-1]
    for r in range(rows):
        for j in range(units):
            line[j] = slab[j * TILE + r]
        scatter(line[0], _arguments(table, compressed, first + r))
