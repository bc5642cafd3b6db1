"""The forward and backward pass of a dense network, for a stack of weight vectors.

Rows go through in tiles of 64, and each weight vector stays on one thread, so results do not
depend on the number of threads. `dense.py` lays out the arrays that are named here.
"""

import math
from typing import Any

import numba
import numpy as np
from numba.extending import register_jitable

from dubiety.network.compiled import simd, sparse
from dubiety.network.compiled.simd import GATE, RECTIFY, SCALE, STORE, TILE, address, uncounted
from dubiety.runtime.jit import FUSING, cached
from dubiety.runtime.vectormath import exp, normal_cdf, tanh

IDENTITY, RELU, TANH, GELU, SILU = range(5)

# Columns of the layer table. WEIGHT and BIAS index the weight vector (BIAS is -1 for none);
# VALUES and SLOPES index a tile's record of activations.
INPUTS, UNITS, WEIGHT, BIAS, ACTIVATION, VALUES, SLOPES = range(7)

product, outer, collapse, *_ = simd.operations(simd.HOST)
_VECTOR_BYTES = simd.HOST.width


@numba.njit(**FUSING)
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


@uncounted
def _forward(shared: Any, w: Any, records: Any, table: Any, out: Any) -> None:
    layers, constants, tiles, compressed = shared
    zeros, is_sparse = constants[TILE:], len(compressed[0]) > 0
    if is_sparse:
        sparse.load(table, w[layers[0, WEIGHT] :], layers[0, UNITS])
    for t in range(-(-out.shape[1] // TILE)):
        record = records[t % len(records)]  # a single record is reused when none need be kept
        rows = min(TILE, out.shape[1] - t * TILE)
        source = address(tiles, t * tiles.shape[1])
        for i in range(len(layers)):
            layer = layers[i]
            depth, units, kind = layer[INPUTS], layer[UNITS], layer[ACTIVATION]
            values = record[layer[VALUES] : layer[VALUES] + units * TILE]
            bias = zeros if layer[BIAS] < 0 else w[layer[BIAS] :]
            if is_sparse and i == 0:
                sparse.forward(table, compressed, t * TILE, rows, bias, kind == RELU, values)
            else:
                operands = (address(values, 0), address(w, layer[WEIGHT]), address(bias, 0), source)
                finish = RECTIFY if kind == RELU else STORE
                product(w[0], (*operands, source, units, depth, depth, 1, rows, finish))
            if kind > RELU:
                _activate(kind, values, record[layer[SLOPES] :])
            source = address(values, 0)
        for j in range(len(out)):
            last, target = record[layers[-1, VALUES] + j * TILE :], out[j, t * TILE :]
            for r in range(rows):
                target[r] = last[r]


@uncounted
def _backward(
    shared: Any, w: Any, records: Any, table: Any, pulled: Any, scratch: Any, gradient: Any
) -> None:
    layers, constants, tiles, compressed = shared
    ones, zeros = address(constants, 0), address(constants, TILE)
    slab, is_sparse = (len(constants) - TILE) * TILE, len(compressed[0]) > 0
    sums = address(scratch, 2 * slab)
    if is_sparse:
        table[:] = 0
    for t in range((pulled.shape[1] - 1) // TILE, -1, -1):  # the last tiles are still in cache
        rows = min(TILE, pulled.shape[1] - t * TILE)
        for j in range(len(pulled)):
            given, target = pulled[j, t * TILE :], scratch[j * TILE :]
            for r in range(rows):
                target[r] = given[r]
            for r in range(rows, TILE):
                target[r] = 0
        record, side = records[t], 0  # the output gradients alternate between two slabs
        for i in range(len(layers) - 1, -1, -1):
            layer, below, delta = layers[i], layers[i - 1], address(scratch, side)
            depth, units = layer[INPUTS], layer[UNITS]
            if is_sparse and i == 0:
                sparse.backward(table, compressed, t * TILE, rows, scratch[side:], units)
            else:
                source = address(record, below[VALUES]) if i else address(tiles[t], 0)
                place = sums + layer[WEIGHT] * _VECTOR_BYTES
                outer(w[0], (place, delta, source, units, depth, rows))
            if layer[BIAS] >= 0:
                outer(w[0], (sums + layer[BIAS] * _VECTOR_BYTES, delta, ones, units, 1, rows))
            if i:
                kind, side = below[ACTIVATION], slab - side
                finish = STORE if kind == IDENTITY else GATE if kind == RELU else SCALE
                operands = (address(scratch, side), address(w, layer[WEIGHT]), zeros, delta)
                slopes = address(record, below[SLOPES])
                product(w[0], (*operands, slopes, depth, units, 1, depth, rows, finish))
    skip, units = layers[0, WEIGHT], layers[0, UNITS]
    resume = skip + is_sparse * units * layers[0, INPUTS]
    for start, stop in ((0, skip), (resume, len(w))):
        collapse(w[0], (address(gradient, start), sums + start * _VECTOR_BYTES, stop - start))
    if is_sparse:
        sparse.unload(table, gradient[skip:], units)


@cached()
def pack(x: np.ndarray, tiles: np.ndarray) -> None:
    """Copy rows ``(N, K)`` into slabs ``(tiles, K * TILE)``, padding the last with zeros."""
    for t in range(-(-len(x) // TILE)):
        slab, rows = tiles[t].reshape(-1, TILE), x[t * TILE : (t + 1) * TILE]
        if len(rows) < TILE:
            slab[:] = 0
        for r in range(len(rows)):
            for k in range(x.shape[1]):
                slab[k, r] = rows[r, k]


@uncounted
def _share(thread: int, threads: int, backward: bool, arrays: Any) -> None:
    """One thread's part of the stack."""
    shared = (arrays[0], arrays[1], arrays[2], (arrays[3], arrays[4], arrays[5]))
    weights, records, tables, outputs, scratch, gradients = arrays[6:]
    for s in range(thread, len(weights), threads):
        w, record, table = weights[s], records[s % len(records)], tables[thread]
        if backward:
            _backward(shared, w, record, table, outputs[s], scratch[thread], gradients[s])
        else:
            _forward(shared, w, record, table, outputs[s])


@cached(calls=[simd, sparse], parallel=True)
def run(threads: int, backward: bool, arrays: Any) -> None:
    if threads == 1:  # no thread pool is touched, which keeps a forked process safe
        _share(0 * threads, threads, backward, arrays)
    else:
        for thread in numba.prange(threads):
            _share(np.int64(thread), threads, backward, arrays)


@register_jitable(inline="always")
def with_buffers(own: Any, tiles: Any, weights: Any, outputs: Any, gradients: Any) -> Any:
    """The `arrays` of `run`, from those that `Dense.arrays` gives and the caller's."""
    layers, constants, starts, columns, values, records, tables, scratch = own
    shared = (layers, constants, tiles, starts, columns, values)
    return (*shared, weights, records, tables, outputs, scratch, gradients)
