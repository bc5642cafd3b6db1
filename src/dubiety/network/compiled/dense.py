"""Runs a stack of `Linear` layers and activations on the Numba kernel."""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from dubiety.network.compiled import kernel, sparse
from dubiety.network.compiled.simd import HOST, TILE
from dubiety.network.layout import Layout
from dubiety.network.trace import DenseLayer
from dubiety.runtime import budget

_KINDS = {
    None: kernel.IDENTITY,
    "relu": kernel.RELU,
    "tanh": kernel.TANH,
    "gelu": kernel.GELU,
    "silu": kernel.SILU,
}
# Activations kept between the two passes should stay in the last-level cache.
_RECORD_BYTES = 8 << 20
# Multiply-adds below which waking a second thread costs more than it saves.
_PARALLEL_WORK = 100_000
# So few rows do not repay transposing the first layer to skip their zeros.
_FEW_ROWS = 16
# Numba's fallback thread pool aborts the process if two threads enter it together.
_POOL = threading.Lock()


def supports(layers: Sequence[DenseLayer]) -> bool:
    """Whether the kernel has each layer's activation."""
    exact = not any(("approximate", "tanh") in layer.options for layer in layers)
    return bool(layers) and exact and all(layer.activation in _KINDS for layer in layers)


@cache
def _pool() -> tuple[int, int]:
    """Start Numba's pool, and give its size and the process that it belongs to."""
    # Starting it resets the OpenMP thread count that it shares with torch.
    threads = torch.get_num_threads()
    numba.get_num_threads()
    torch.set_num_threads(threads)
    return int(numba.config.NUMBA_NUM_THREADS), os.getpid()  # type: ignore[attr-defined]


@dataclass
class _Workspace:
    """Buffers of one pair of passes."""

    key: tuple[int, ...]
    tiles: np.ndarray
    records: np.ndarray
    scratch: np.ndarray
    tables: np.ndarray
    compressed: tuple[np.ndarray, ...] = ()


class Dense:
    """Outputs and gradients of a dense network, for weights ``(S, D)`` and inputs ``(N, K)``."""

    def __init__(self, layers: Sequence[DenseLayer], layout: Layout, dtype: torch.dtype) -> None:
        offsets = {slot.name: slot.span.start for slot in layout}
        table, self._record, self._size = [], 0, layout.size
        for layer in layers:
            kind, values = _KINDS[layer.activation], self._record
            slopes = values + layer.units * TILE if kind > kernel.RELU else values
            bias = -1 if layer.bias is None else offsets[layer.bias]
            table.append(
                [layer.inputs, layer.units, offsets[layer.weight], bias, kind, values, slopes]
            )
            self._record = slopes + layer.units * TILE
        self._table = np.array(table, np.int64)
        self._dtype, self._inputs, self._outputs = dtype, layers[0].inputs, layers[-1].units
        self._widest = max(layer.units for layer in layers)
        self._constants = self._zeros(TILE + self._widest)
        self._constants[:TILE] = 1
        self._uncompressed = (np.zeros(0, np.int64), np.zeros(0, np.int64), self._zeros(0))
        self._spare: list[_Workspace] = []
        self._idle: dict[int, _Workspace] = {}  # that of the last `forward`; a thread pops it

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_spare": [], "_idle": {}}

    def rows_at_once(self, stack: int) -> int:
        """How many rows `vjp` should be given."""
        tile_bytes = (stack * self._record + self._inputs * TILE) * self._dtype.itemsize
        return TILE * max(8, _RECORD_BYTES // tile_bytes)

    def forward(self, weights: Tensor, x: Tensor) -> Tensor:
        """Outputs ``(S, N, O)``, keeping nothing."""
        w, rows = weights.contiguous().numpy(), x.shape[0]
        threads, space = self._threads(weights, rows), self._idle.pop(0, None)
        if space is None or space.key != (threads,) or rows > TILE * len(space.tiles):
            records, scratch = self._zeros(threads, 1, self._record), self._zeros(1, 1)
            space = _Workspace(
                (threads,), self._tiles(rows), records, scratch, self._tables(threads)
            )
        outputs = self._outputs_of(w, x, threads, space)
        if space.tiles.nbytes <= budget.BLOCK_BYTES:
            self._idle[0] = space
        return outputs

    def vjp(self, weights: Tensor, x: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Outputs ``(S, N, O)``, and a function, good for one call, that pulls a gradient back."""
        threads, w = self._threads(weights, len(x)), weights.contiguous().numpy()
        space = self._workspace(len(w), w.shape[1], -(-len(x) // TILE), threads)
        outputs = self._outputs_of(w, x, threads, space)

        def pull(gradient: Tensor) -> Tensor:
            if gradient.shape != outputs.shape or gradient.dtype != outputs.dtype:
                raise ValueError(f"A gradient {gradient.shape} does not suit {outputs.shape}.")
            out = np.empty_like(w)
            self._run(threads, True, w, space, gradient.mT.contiguous().numpy(), out)
            self._spare = [space]
            return torch.from_numpy(out)

        return outputs, pull

    def packed(self, x: np.ndarray) -> np.ndarray:
        """Rows ``(N, K)`` as the tiles that `kernel.run` reads."""
        tiles = self._tiles(len(x))
        kernel.pack(x, tiles)
        return tiles

    def compressed(self, x: np.ndarray) -> tuple[np.ndarray, ...]:
        """Rows ``(N, K)`` without their zeros; or empty arrays, if skipping those would not pay."""
        break_even = self._inputs // 3 - 12  # nonzeros in a row, as measured
        if break_even > 0 and len(x) > _FEW_ROWS:
            return sparse.compress(x, break_even * len(x))
        return self._uncompressed

    def arrays(self, size: int, tiles: int) -> tuple[Any, ...]:
        """For `kernel.with_buffers`, on one vector of this `size` and so many `tiles`."""
        space = self._workspace(1, size, tiles, 1)
        shared = (self._table, self._constants, *self._uncompressed)
        return *shared, space.records, space.tables, space.scratch

    def _outputs_of(self, w: np.ndarray, x: Tensor, threads: int, space: _Workspace) -> Tensor:
        # The kernel works on raw addresses, so nothing of another size or type may reach it.
        if w.shape[1] < self._size or x.shape[1] != self._inputs or w.dtype != space.tiles.dtype:
            raise ValueError(f"Weights {w.shape} or inputs {x.shape} do not suit this network.")
        rows = np.ascontiguousarray(x.numpy(force=True), w.dtype)
        space.compressed = self.compressed(rows)
        if not len(space.compressed[0]):
            kernel.pack(rows, space.tiles)
        outputs = np.empty((len(w), self._outputs, len(rows)), w.dtype)
        self._run(threads, False, w, space, outputs, w)
        return torch.from_numpy(outputs.transpose(0, 2, 1))

    def _workspace(self, stack: int, size: int, tiles: int, threads: int) -> _Workspace:
        if self._spare:
            space = self._spare.pop()
            if space.key == (stack, size, threads) and tiles <= len(space.tiles):
                return space
        # Two slabs of output gradients, then a vector of partial sums for each weight.
        scratch = 2 * self._widest * TILE + size * HOST.width // self._dtype.itemsize
        return _Workspace(
            (stack, size, threads),
            self._tiles(tiles * TILE),
            self._zeros(stack, tiles, self._record),
            self._zeros(threads, -(-scratch // TILE) * TILE),
            self._tables(threads),
        )

    def _tiles(self, rows: int) -> np.ndarray:
        return torch.empty(
            -(-rows // TILE), self._inputs * TILE, dtype=self._dtype, device="cpu"
        ).numpy()

    def _tables(self, threads: int) -> np.ndarray:
        return self._zeros(threads, self._inputs + 1, -(-self._table[0, kernel.UNITS] // 16) * 16)

    def _zeros(self, *shape: int) -> np.ndarray:
        return torch.zeros(shape, dtype=self._dtype, device="cpu").numpy()  # aligned to 64 bytes

    def _threads(self, weights: Tensor, rows: int) -> int:
        size, owner = _pool()
        # Numba ends a forked child that enters its parent's pool.
        if weights.numel() * rows <= _PARALLEL_WORK or owner != os.getpid():
            return 1
        return min(torch.get_num_threads(), size, len(weights))

    def _run(
        self,
        threads: int,
        backward: bool,
        w: np.ndarray,
        space: _Workspace,
        outputs: np.ndarray,
        gradients: np.ndarray,
    ) -> None:
        shared = (self._table, self._constants, space.tiles, *space.compressed)
        arrays = (*shared, w, space.records, space.tables, outputs, space.scratch, gradients)
        if threads == 1:
            kernel.run(1, backward, arrays)
            return
        with _POOL:
            before = numba.get_num_threads()
            numba.set_num_threads(threads)
            try:
                kernel.run(threads, backward, arrays)
            finally:
                numba.set_num_threads(before)
