"""Running sums of the curvature over chunks of rows, for each structure."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from dubiety.errors import NumericalError
from dubiety.laplace.fisher import Fisher, signs
from dubiety.laplace.linalg import kronecker
from dubiety.laplace.linalg.gram import add_gram, symmetric
from dubiety.laplace.structure import Scheme, dense_sides
from dubiety.model.joint import Model
from dubiety.network.jacobians.layers import WeightBlock
from dubiety.network.jacobians.linearisation import Linearisation, outer, with_ones
from dubiety.runtime import budget
from dubiety.runtime.ranks import Ranks

# A layer's input factor is averaged over about this many positions, or all if they are fewer.
_POSITIONS = 100_000
# Input factors up to this width are summed in float64, for the sake of collinear columns.
_NARROW = 128


class Whole:
    """The rows of ``J``, while they are fewer than the weights, and then ``J.T @ J``."""

    resumable = ("_jacobians", "_gram")

    def __init__(self, model: Model, scheme: Scheme, generator: torch.Generator) -> None:
        self._network, self._blocks, self._generator = model.network, scheme.blocks, generator
        self._by_rows = len(model.data) * math.prod(model.network.output_shape) < model.network.size
        self._jacobians: list[Tensor] = []
        size = 0 if self._by_rows else model.network.size
        self._gram = torch.zeros(size, size, dtype=torch.float64, device=model.network.device)

    def add(self, linear: Linearisation, fisher: Fisher, among: int) -> None:
        directions = torch.stack(list(fisher.directions(fisher.root.shape[1], self._generator)))
        parts = [part.flatten(2) for part in linear.jacobians(self._blocks, directions)]
        jacobian = torch.cat(parts, 2).flatten(0, 1)
        if self._by_rows:
            self._jacobians.append(jacobian)
        else:
            add_gram(self._gram, jacobian.double())

    def parts(self, ranks: Ranks) -> Tensor:
        if not self._by_rows:
            return _finite(ranks.sum(self._gram))
        jacobian, size = _finite(ranks.cat(torch.cat(self._jacobians)).double()), self._network.size
        return (
            jacobian if len(jacobian) < size else add_gram(jacobian.new_zeros(size, size), jacobian)
        )


class Blockwise:
    """Kronecker factors or a diagonal, for each block."""

    resumable = ("_sums",)

    def __init__(self, model: Model, scheme: Scheme, generator: torch.Generator) -> None:
        like = torch.empty(0, dtype=model.network.dtype, device=model.network.device)
        factored = scheme.structure == "kronecker"
        self._scheme, self._generator = scheme, generator
        self._sums = [
            (_Factors if factored and block.is_layer else _Squares)(block, like)
            for block in scheme.blocks
        ]

    def add(self, linear: Linearisation, fisher: Fisher, among: int) -> None:
        """Add a chunk, which is `among` about so many rows in all."""
        scheme, generator = self._scheme, self._generator
        sums = dict(zip(scheme.blocks, self._sums, strict=True))
        hidden, others = [], [block for block in scheme.blocks if not block.is_layer]
        for block in (block for block in scheme.blocks if block.is_layer):
            if block.final and (each := fisher.by_position(block)):
                a = with_ones(block, linear.inputs(block))
                sums[block].add_output_layer(a.flatten(1, 2)[:, :, None], each)
            else:
                sums[block].add_inputs(linear, fisher, among)
                hidden.append(block)
        for direction in fisher.directions(scheme.probes if hidden else 0, generator):
            for block, signal in zip(hidden, linear.signals(hidden, direction), strict=True):
                sums[block].add_signal(signal)
        for span, direction in _passes(scheme, fisher, generator) if others else ():
            for block, g in zip(others, linear.gradients(others, span, direction), strict=True):
                sums[block].add_gradients(g)  # type: ignore[union-attr]

    def parts(self, ranks: Ranks) -> list[kronecker.Kronecker | kronecker.Diagonal]:
        return [total.curvature(ranks) for total in self._sums]


def _passes(
    scheme: Scheme, fisher: Fisher, generator: torch.Generator
) -> Iterator[tuple[slice, Tensor]]:
    """Rows and directions whose summed gradients, squared, add up to the diagonal.

    Where rows share a pass, random signs cancel the products of different rows on average.
    """
    for rows in budget.spans(len(fisher.root), scheme.rows_per_pass):
        probes = scheme.probes if scheme.rows_per_pass == 1 else 1
        directions = torch.stack(list(fisher[rows].directions(probes, generator)))
        yield rows, directions * signs(directions[..., :1], generator)


class _Squares:
    """The diagonal of one block."""

    resumable = ("total",)

    def __init__(self, block: WeightBlock, like: Tensor) -> None:
        self.block, self.total = block, like.new_zeros(block.shape)

    def add_inputs(self, linear: Linearisation, fisher: Fisher, among: int) -> None:
        self.inputs = with_ones(self.block, linear.inputs(self.block))

    def add_output_layer(self, a: Tensor, fisher: Fisher) -> None:
        self.total += fisher.diagonal.T @ a[:, :, 0].square()

    def add_signal(self, g: Tensor) -> None:
        if g.shape[2] == 1:
            self.total += g[:, :, 0].square().mT @ self.inputs[:, :, 0].square()
            return
        for rows in budget.spans(g.shape[1], budget.BLOCK_BYTES // self.total.nbytes):
            self.add_gradients(outer(g[None, :, rows], self.inputs[:, rows])[0])

    def add_gradients(self, gradients: Tensor) -> None:
        self.total += gradients.square().sum(0)

    def curvature(self, ranks: Ranks) -> kronecker.Diagonal:
        return kronecker.Diagonal(_finite(ranks.sum(self.total)))


class _Factors:
    """The Kronecker factors of one layer: the sum of ``g g.T``, and the mean of ``a a.T``.

    The mean weighs each row by the trace of its Fisher information. Positions count as further
    rows, unless the layer is pooled, when they are merged first (the *expand* and *reduce* forms
    of Eschenhagen et al. 2023).
    """

    resumable = ("units", "columns", "count", "stride", "seen")

    def __init__(self, block: WeightBlock, like: Tensor) -> None:
        self.block, self.dtype = block, like.dtype
        self.units, self.columns = (
            like.new_zeros(block.shape[0], *[width] * (1 + is_dense))
            for width, is_dense in zip(block.shape[1:], dense_sides(block), strict=True)
        )
        if block.shape[2] <= _NARROW:
            self.columns = self.columns.double()
        self.count, self.stride, self.seen = like.new_zeros((), dtype=torch.float64), 0, 0

    def add_inputs(self, linear: Linearisation, fisher: Fisher, among: int) -> None:
        block = self.block
        if not self.stride:
            positions = 1 if block.pooled else linear.inputs(block, slice(1)).shape[2]
            enough = max(_POSITIONS, 100 * block.shape[2])
            self.stride = max(1, min(positions, among * positions // enough))
        keep = slice(-self.seen % self.stride, None, self.stride)
        self.seen += len(fisher.root)
        if keep.start < len(fisher.root):
            a = with_ones(block, linear.inputs(block, keep))
            a = a.mean(2, keepdim=True) if block.pooled else a
            traces = fisher[keep].diagonal.sum(1) + 1e-20
            shares = fisher[keep].labelled(a.shape[2]).to(traces) + 1e-12  # padding has none
            weights = traces[:, None] * (shares / shares.mean(1, keepdim=True))
            self._add(self.columns, (a * weights.sqrt()[..., None]).flatten(1, 2))
            self.count += traces.sum() * a.shape[2]

    def add_output_layer(self, a: Tensor, fisher: Fisher) -> None:
        """Both factors, from inputs with one position, and with no backward pass."""
        diagonal = fisher.diagonal
        traces = diagonal.sum(1) + 1e-20
        self._add(self.columns, a[:, :, 0] * traces.sqrt()[:, None])
        self.count += traces.sum()
        self.units += fisher.summed() if self.units.ndim == 3 else diagonal.sum(0)

    def add_signal(self, g: Tensor) -> None:
        self._add(self.units, g.sum(2) if self.block.pooled else g.flatten(1, 2))

    def curvature(self, ranks: Ranks) -> kronecker.Kronecker:
        sums = (ranks.sum(self.units), ranks.sum(self.columns))
        units, columns = (_finite(symmetric(f) if f.ndim == 3 else f) for f in sums)
        return kronecker.Kronecker(units, columns / float(ranks.sum(self.count)), self.dtype)

    def _add(self, total: Tensor, rows: Tensor) -> None:
        if total.ndim == 2:
            total += rows.square().sum(1)
        else:
            add_gram(total, rows.to(total))


def _finite(values: Tensor) -> Tensor:
    if not values.sum().isfinite():
        raise NumericalError(
            "The network's gradients are not finite for some rows of X, so it has no curvature."
        )
    return values
