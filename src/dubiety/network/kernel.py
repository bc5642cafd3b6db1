"""The forward and backward pass of a dense network, for a stack of weight vectors.

Rows go through in tiles of 64, and each weight vector stays on one thread, so results do not
depend on the number of threads. `dense.py` lays out the arrays that are named here.
"""

import math
from typing import Any

import numba
import numpy as np

from dubiety import vectormath
from dubiety.network import simd
from dubiety.network.simd import GATE, RECTIFY, SCALE, STORE, TILE
from dubiety.vectormath import exp, normal_cdf, tanh

IDENTITY, RELU, TANH, GELU, SILU = range(5)

# Columns of the layer table. WEIGHT and BIAS index the weight vector (BIAS is -1 for none);
# VALUES and SLOPES index a tile's record of activations.
INPUTS, UNITS, WEIGHT, BIAS, ACTIVATION, VALUES, SLOPES = range(7)

product, outer, collapse = simd.operations(simd.HOST)
_VECTOR_BYTES = simd.HOST.width


@numba.njit(inline="always")
def _at(array: np.ndarray, index: int) -> int:
    return np.int64(array.ctypes.data) + index * array.itemsize  # type: ignore[return-value]


@numba.njit(fastmath={"contract"}, error_model="numpy")
def _activate(kind: int, values: np.ndarray, slopes: np.ndarray) -> None:
    """Apply a smooth activation to `values` in place, and write its derivative to `slopes`."""
    real = values.dtype.type
    one = real(1)
    if kind == TANH:
        for i in range(len(values)):
            value = tanh(values[i])
            values[i], slopes[i] = value, one - value * value
    elif kind == SILU:
        for i in range(len(values)):
            gate = one / (one + exp(-values[i]))
            value = values[i] * gate
            values[i], slopes[i] = value, gate + value * (one - gate)
    else:
        for i in range(len(values)):
            x = values[i]
            gate = normal_cdf(x)
            density = real(1 / math.sqrt(2 * math.pi)) * exp(real(-0.5) * x * x)
            values[i], slopes[i] = x * gate, gate + x * density


@numba.njit
def _forward(layers: Any, w: Any, tiles: Any, records: Any, constants: Any, out: Any) -> None:
    zeros = _at(constants, TILE)
    for t in range(len(tiles)):
        record = records[t % len(records)]  # a single record is reused when none need be kept
        rows = min(TILE, out.shape[1] - t * TILE)
        source = _at(tiles[t], 0)
        for layer in layers:
            depth, units, kind = layer[INPUTS], layer[UNITS], layer[ACTIVATION]
            values = record[layer[VALUES] : layer[VALUES] + units * TILE]
            bias = zeros if layer[BIAS] < 0 else _at(w, layer[BIAS])
            addresses = (_at(values, 0), _at(w, layer[WEIGHT]), bias, source, source)
            finish = RECTIFY if kind == RELU else STORE
            product(w[0], (*addresses, units, depth, depth, 1, rows, finish))
            if kind > RELU:
                _activate(kind, values, record[layer[SLOPES] :])
            source = _at(values, 0)
        for j in range(len(out)):
            last, target = record[layers[-1, VALUES] + j * TILE :], out[j, t * TILE :]
            for r in range(rows):
                target[r] = last[r]


@numba.njit
def _backward(
    layers: Any, w: Any, tiles: Any, records: Any, constants: Any, pulled: Any, scratch: Any
) -> None:
    ones, zeros = _at(constants, 0), _at(constants, TILE)
    slab = (len(constants) - TILE) * TILE
    sums = _at(scratch, 2 * slab)
    for t in range(len(tiles) - 1, -1, -1):  # the last tiles are the ones still in cache
        rows = min(TILE, pulled.shape[1] - t * TILE)
        for j in range(len(pulled)):
            given, target = pulled[j, t * TILE :], scratch[j * TILE :]
            for r in range(rows):
                target[r] = given[r]
            for r in range(rows, TILE):
                target[r] = 0
        record, delta, spare = records[t], _at(scratch, 0), _at(scratch, slab)
        for i in range(len(layers) - 1, -1, -1):
            layer, below = layers[i], layers[i - 1]
            depth, units = layer[INPUTS], layer[UNITS]
            source = _at(record, below[VALUES]) if i else _at(tiles[t], 0)
            outer(w[0], (sums + layer[WEIGHT] * _VECTOR_BYTES, delta, source, units, depth, rows))
            if layer[BIAS] >= 0:
                outer(w[0], (sums + layer[BIAS] * _VECTOR_BYTES, delta, ones, units, 1, rows))
            if i:
                kind = below[ACTIVATION]
                finish = STORE if kind == IDENTITY else GATE if kind == RELU else SCALE
                addresses = (spare, _at(w, layer[WEIGHT]), zeros, delta, _at(record, below[SLOPES]))
                product(w[0], (*addresses, depth, units, 1, depth, rows, finish))
                delta, spare = spare, delta


@numba.njit
def _share(thread: int, threads: int, backward: bool, arrays: Any) -> None:
    """One thread's part of the stack."""
    layers, weights, tiles, records, constants, outputs, scratch, gradients = arrays
    for s in range(thread, len(weights), threads):
        w, record = weights[s], records[s % len(records)]
        if backward:
            _backward(layers, w, tiles, record, constants, outputs[s], scratch[thread])
            sums = _at(scratch[thread], 2 * (len(constants) - TILE) * TILE)
            collapse(w[0], (_at(gradients[s], 0), sums, len(w)))
        else:
            _forward(layers, w, tiles, record, constants, outputs[s])


@numba.njit(cache=True, nogil=True)
def pack(x: np.ndarray, tiles: np.ndarray) -> None:
    """Copy rows ``(N, K)`` into slabs ``(tiles, K * TILE)``, padding the last with zeros."""
    for t in range(len(tiles)):
        slab, rows = tiles[t].reshape(-1, TILE), x[t * TILE : (t + 1) * TILE]
        if len(rows) < TILE:
            slab[:] = 0
        for r in range(len(rows)):
            for k in range(x.shape[1]):
                slab[k, r] = rows[r, k]


def _cached_entry() -> Any:
    edition = vectormath.edition(simd.__file__)

    @numba.njit(cache=True, nogil=True, parallel=True)
    def run(threads, backward, layers, weights, tiles, records, constants, outputs, scratch, out):  # type: ignore[no-untyped-def]
        if threads == 1:  # no thread pool is touched, which keeps a forked process safe
            arrays = (layers, weights, tiles, records, constants, outputs, scratch, out)
            _share(np.int64(0), threads, backward, arrays)
        else:
            for thread in numba.prange(threads):
                shared = (layers, weights, tiles, records, constants, outputs, scratch, out)
                _share(np.int64(thread), threads, backward, shared)
        return edition

    return run


run = _cached_entry()
