"""Register-blocked matrix products over one tile of rows, as Numba intrinsics.

A *slab* is a ``(units, TILE)`` array, so that rows lie in the vector lanes. The intrinsics
take addresses in bytes and strides in elements, and emit LLVM vector code whose block
shapes follow from the CPU's register file.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

TILE = 64

# What `product` does to a block while it is still in registers.
STORE, RECTIFY, GATE, SCALE = range(4)

_INDEX = ir.IntType(64)
_LANE = ir.IntType(32)


class Registers(NamedTuple):
    """A CPU's vector register file."""

    number: int
    width: int  # bytes

    @classmethod
    def of(cls, features: str) -> "Registers":
        """Read an LLVM feature string such as ``"+avx2,-avx512f"``."""
        enabled = set(features.split(","))
        if "+avx512f" in enabled:
            return cls(32, 64)
        if "+avx" in enabled:
            return cls(16, 32)
        return cls(16, 16) if "+sse2" in enabled else cls(32, 16)  # the latter is Arm's NEON


_FEATURES = config.CPU_FEATURES  # type: ignore[attr-defined]
HOST = Registers.of(get_host_cpu_features() if _FEATURES is None else _FEATURES)


# Compiles without reference counting, on which threads that slice one array would contend.
uncounted: Any = numba.njit(_nrt=False)  # type: ignore[call-overload]


@numba.njit(inline="always")
def address(array: Any, index: int) -> Any:
    """Where element `index` of a contiguous array lies."""
    return np.int64(array.ctypes.data) + index * array.itemsize


class _Emitter:
    """Vector instructions of one floating-point type."""

    def __init__(self, builder: ir.IRBuilder, bits: int, registers: Registers) -> None:
        self.builder = builder
        self.lanes = registers.width * 8 // bits
        self.scalar = ir.FloatType() if bits == 32 else ir.DoubleType()
        self.vector = ir.VectorType(self.scalar, self.lanes)
        self.zero = ir.Constant(self.vector, [0.0] * self.lanes)
        signature = ir.FunctionType(self.vector, [self.vector] * 3)
        name = f"llvm.fmuladd.v{self.lanes}f{bits}"
        self._fma = cgutils.get_or_insert_function(builder.module, signature, name)

    def pointer(self, address: ir.Value) -> ir.Value:
        return self.builder.inttoptr(address, self.scalar.as_pointer())

    def at(self, pointer: ir.Value, *factors: ir.Value | int) -> ir.Value:
        """`pointer`, advanced by the product of `factors`."""
        offset = _INDEX(1)
        for factor in factors:
            offset = self.builder.mul(offset, _INDEX(factor) if isinstance(factor, int) else factor)
        return self.builder.gep(pointer, [offset])

    def load(self, pointer: ir.Value) -> ir.Value:
        return self.builder.load(self.builder.bitcast(pointer, self.vector.as_pointer()), align=4)

    def store(self, value: ir.Value, pointer: ir.Value) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, self.vector.as_pointer()), align=4)

    def broadcast(self, pointer: ir.Value) -> ir.Value:
        first = self.builder.insert_element(self.zero, self.builder.load(pointer), _LANE(0))
        mask = ir.Constant(ir.VectorType(_LANE, self.lanes), [0] * self.lanes)
        return self.builder.shuffle_vector(first, first, mask)

    def accumulator(self, value: ir.Value) -> ir.Value:
        return cgutils.alloca_once_value(self.builder, value)

    def multiply_add(self, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
        return self.builder.call(self._fma, [a, b, c])

    def accumulate(self, total: ir.Value, a: ir.Value, b: ir.Value) -> None:
        self.builder.store(self.multiply_add(a, b, self.builder.load(total)), total)

    def where_positive(self, test: ir.Value, value: ir.Value) -> ir.Value:
        # Unordered, so that a NaN passes through as it does in torch.
        passes = self.builder.fcmp_unordered(">", test, self.zero)
        return self.builder.select(passes, value, self.zero)

    @contextmanager
    def loop(self, start: ir.Value, stop: ir.Value, step: int) -> Iterator[ir.Value]:
        with cgutils.for_range_slice(self.builder, start, stop, _INDEX(step)) as (index, _):
            yield index

    def blocks(self, count: ir.Value, sizes: tuple[int, ...]) -> Iterator[tuple[ir.Value, int]]:
        """Cover ``range(count)`` with blocks of falling `sizes`; yields inside each loop."""
        start = _INDEX(0)
        for size in sizes:
            left_over = self.builder.srem(self.builder.sub(count, start), _INDEX(size))
            stop = self.builder.sub(count, left_over)
            with self.loop(start, stop, size) as index:
                yield index, size
            start = stop


def _intrinsic(emit: Callable[..., None], registers: Registers) -> Any:
    """Wrap `emit` as ``f(like, integers)``; the scalar `like` gives the floating-point type."""

    @intrinsic
    def operation(_: Any, like: Any, integers: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            emitter = _Emitter(builder, like.bitwidth, registers)
            emit(emitter, registers, *cgutils.unpack_tuple(builder, arguments[1]))

        return types.void(like, types.UniTuple(types.int64, len(integers))), generate

    return operation


def _product(e: _Emitter, registers: Registers, *arguments: ir.Value) -> None:
    """``out[j] = finish(bias[j] + sum_k w[j * j_stride + k * k_stride] * x[k])``."""
    is_narrow = e.builder.icmp_signed("<=", arguments[9], _INDEX(e.lanes))
    with e.builder.if_else(is_narrow) as (narrow, wide):
        with narrow:  # the rows fill one vector, as when predicting a single row
            _product_in_blocks(e, registers, arguments, (8, 3, 1), (1,))
        with wide:
            _product_in_blocks(e, registers, arguments, (6, 2, 1), (8, 4, 2))


def _product_in_blocks(
    e: _Emitter,
    registers: Registers,
    arguments: tuple[ir.Value, ...],
    heights: tuple[int, ...],
    widths: tuple[int, ...],
) -> None:
    """Blocks are `heights` units by the first of `widths` vectors that fits."""
    out, w, bias, x, other = map(e.pointer, arguments[:5])
    units, depth, j_stride, k_stride, rows, finish = arguments[5:]
    b = e.builder
    for j, height in e.blocks(units, heights):
        # The block, a row of x and one weight must all stay in registers.
        fits = (v for v in widths if (height + 1) * v < registers.number)
        width = min(next(fits), TILE // e.lanes)
        cells = [(r, v) for r in range(height) for v in range(width)]
        with e.loop(_INDEX(0), rows, width * e.lanes) as row:
            starts = [e.broadcast(e.at(e.at(bias, j), r)) for r in range(height)]
            totals = {(r, v): e.accumulator(starts[r]) for r, v in cells}
            weights = [e.at(e.at(w, j, j_stride), r, j_stride) for r in range(height)]
            with e.loop(_INDEX(0), depth, 1) as k:
                xs = [e.load(e.at(e.at(e.at(x, row), k, TILE), v * e.lanes)) for v in range(width)]
                for r in range(height):
                    weight = e.broadcast(e.at(weights[r], k, k_stride))
                    for v in range(width):
                        e.accumulate(totals[r, v], weight, xs[v])
            corner = b.add(b.mul(j, _INDEX(TILE)), row)
            for mode in (STORE, RECTIFY, GATE, SCALE):
                with b.if_then(b.icmp_signed("==", finish, _INDEX(mode))):
                    for r, v in cells:
                        offset = b.add(corner, _INDEX(r * TILE + v * e.lanes))
                        value = _finish(e, mode, b.load(totals[r, v]), e.at(other, offset))
                        e.store(value, e.at(out, offset))


def _finish(e: _Emitter, mode: int, value: ir.Value, other: ir.Value) -> ir.Value:
    if mode == RECTIFY:
        return e.where_positive(value, value)
    if mode == GATE:
        return e.where_positive(e.load(other), value)
    return e.builder.fmul(value, e.load(other)) if mode == SCALE else value


def _outer(e: _Emitter, registers: Registers, *arguments: ir.Value) -> None:
    """``sums[j, k] += d[j] * x[k]``, each sum kept as a vector of partial sums."""
    sums, d, x = map(e.pointer, arguments[:3])
    units, depth, rows = arguments[3:]
    side = 3 if registers.number == 16 else 5
    for j, height in e.blocks(units, (side, 2, 1)):
        for k, width in e.blocks(depth, (side, 2, 1)):
            corner = e.at(e.at(sums, j, depth, e.lanes), k, e.lanes)
            places = {
                (r, c): e.at(e.at(corner, r, depth, e.lanes), c * e.lanes)
                for r in range(height)
                for c in range(width)
            }
            totals = {cell: e.accumulator(e.zero) for cell in places}
            with e.loop(_INDEX(0), rows, e.lanes) as row:
                ds = [e.load(e.at(e.at(e.at(d, j, TILE), row), r * TILE)) for r in range(height)]
                for c in range(width):
                    column = e.load(e.at(e.at(e.at(x, k, TILE), row), c * TILE))
                    for r in range(height):
                        e.accumulate(totals[r, c], ds[r], column)
            for cell, place in places.items():
                e.store(e.builder.fadd(e.builder.load(totals[cell]), e.load(place)), place)


def _collapse(e: _Emitter, registers: Registers, *arguments: ir.Value) -> None:
    """``out[i] = sum(sums[i])``, leaving `sums` zero for the next pass."""
    out, sums = map(e.pointer, arguments[:2])
    b = e.builder
    for i, size in e.blocks(arguments[2], (e.lanes, 1)):
        places = [e.at(e.at(sums, i, e.lanes), n * e.lanes) for n in range(size)]
        parts = [e.load(place) for place in places]
        for _ in range(e.lanes.bit_length() - 1):  # each round adds neighbouring lanes
            pairs = zip(parts[::2], parts[1::2] or parts, strict=True)
            parts = [b.fadd(*(_alternate(e, p, q, odd) for odd in (0, 1))) for p, q in pairs]
        if size == 1:
            b.store(b.extract_element(parts[0], _LANE(0)), e.at(out, i))
        else:
            e.store(parts[0], e.at(out, i))
        for place in places:
            e.store(e.zero, place)


def _alternate(e: _Emitter, first: ir.Value, second: ir.Value, start: int) -> ir.Value:
    mask = ir.Constant(ir.VectorType(_LANE, e.lanes), list(range(start, 2 * e.lanes, 2)))
    return e.builder.shuffle_vector(first, second, mask)


def _sparse(e: _Emitter, registers: Registers, *arguments: ir.Value, gather: bool) -> None:
    """``line += values[i] * table[columns[i]]``, or ``table[columns[i]] += values[i] * line``."""
    b = e.builder
    line, table, values = (e.pointer(arguments[i]) for i in (0, 1, 3))
    columns, (count, width) = b.inttoptr(arguments[2], _INDEX.as_pointer()), arguments[4:]
    for start, size in e.blocks(width, (4 * e.lanes, 2 * e.lanes, e.lanes)):
        offsets = [b.add(start, _INDEX(lane)) for lane in range(0, size, e.lanes)]
        held = [e.accumulator(e.load(e.at(line, offset))) for offset in offsets]
        with e.loop(_INDEX(0), count, 1) as i:
            row, value = e.at(table, b.load(e.at(columns, i)), width), e.broadcast(e.at(values, i))
            for offset, part in zip(offsets, held, strict=True):
                stored = e.load(e.at(row, offset))
                if gather:
                    e.accumulate(part, value, stored)
                else:
                    e.store(e.multiply_add(value, b.load(part), stored), e.at(row, offset))
        for offset, part in zip(offsets, held, strict=True):
            e.store(b.load(part), e.at(line, offset))


class Operations(NamedTuple):
    product: Any
    outer: Any
    collapse: Any
    gather: Any
    scatter: Any


def operations(registers: Registers) -> Operations:
    """The intrinsics for a register file."""
    sparse = [partial(_sparse, gather=gather) for gather in (True, False)]
    emitters: list[Callable[..., None]] = [_product, _outer, _collapse, *sparse]
    return Operations(*(_intrinsic(emit, registers) for emit in emitters))
