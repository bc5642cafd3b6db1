"""Measures ``H = sum over rows of J.T @ Fisher @ J``, whole or one block at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dubiety import budget
from dubiety.curvature.fisher import Fisher, signs
from dubiety.curvature.gaussian import BlockGaussian, JointGaussian
from dubiety.curvature.structure import Scheme, dense_sides
from dubiety.data import Data
from dubiety.errors import NumericalError
from dubiety.linalg import dense, kronecker
from dubiety.linalg.gram import add_gram, symmetric
from dubiety.model import Model
from dubiety.network.layers import WeightBlock
from dubiety.network.linearisation import Linearisation, outer, precise, rows_at_once, with_ones
from dubiety.progress import Advance

# A layer's input factor is averaged over about this many positions, or all if they are fewer.
_POSITIONS = 100_000
# Input factors up to this width are summed in float64, for the sake of collinear columns.
_NARROW = 128


@dataclass(frozen=True)
class Precision:
    """A curvature plus a prior's precision, factorised."""

    blocks: Sequence[WeightBlock]
    parts: list[kronecker.Damped] | dense.ByWeights | dense.ByRows

    def determined(self) -> Tensor:
        """The number of well-determined weights in each column of each block, end to end."""
        if isinstance(self.parts, list):
            return torch.cat([part.determined() for part in self.parts])
        each = self.parts.determined().split([block.size for block in self.blocks])
        return torch.cat(
            [v.view(-1, b.shape[2]).sum(0) for v, b in zip(each, self.blocks, strict=True)]
        )

    def log_det(self) -> float:
        """The log of the prior's volume over the posterior's, twice."""
        parts = self.parts if isinstance(self.parts, list) else [self.parts]
        return sum(part.log_det() for part in parts)

    def inverse(self) -> BlockGaussian | JointGaussian:
        if isinstance(self.parts, list):
            return BlockGaussian(list(self.blocks), [part.inverse() for part in self.parts])
        return JointGaussian(list(self.blocks), self.parts.inverse())


@dataclass(frozen=True)
class Curvature:
    """A part for each block; or else ``J (R, D)`` if ``R < D``, and otherwise ``J.T @ J``."""

    blocks: Sequence[WeightBlock]
    parts: list[kronecker.Kronecker | kronecker.Diagonal] | Tensor

    @property
    def rank(self) -> int:
        """An upper bound."""
        if isinstance(self.parts, list):
            return sum(block.size for block in self.blocks)
        return len(self.parts)

    def plus(self, precision: Tensor, scale: float = 1.0) -> Precision:
        """``scale * H + diag(precision)``, with a `precision` for each column of each block."""
        columns = precision.split([block.shape[2] for block in self.blocks])
        if isinstance(self.parts, list):
            pairs = zip(self.parts, columns, strict=True)
            return Precision(self.blocks, [kronecker.Damped(h, p, scale) for h, p in pairs])
        each = [p.expand(b.shape).flatten() for p, b in zip(columns, self.blocks, strict=True)]
        form = dense.ByRows if len(self.parts) < self.parts.shape[1] else dense.ByWeights
        return Precision(self.blocks, form(self.parts, torch.cat(each), scale))


Chunks = Iterator[tuple[slice, Linearisation, Fisher]]


def measure(
    model: Model, scheme: Scheme, h: Tensor, generator: torch.Generator, advance: Advance
) -> tuple[Curvature, float]:
    """The curvature and the log likelihood, at the weights that the network holds."""
    network, outputs = model.network, math.prod(model.network.output_shape)
    log_likelihoods: list[float] = []

    def chunks(data: Data, blocks: Sequence[WeightBlock], values_per_row: int) -> Chunks:
        for rows in budget.spans(len(data), rows_at_once(network, values_per_row)):
            batch = data[rows]
            linear = Linearisation(network, blocks, batch.x)
            if data is model.data:
                model.predictor.require_finite(linear.output)
                family = model.likelihood.given(linear.output[None].double(), h[None].double())
                log_likelihoods.append(float(family.log_prob(batch.y).sum()))
                advance(len(batch))
            yield rows, linear, Fisher.of(model.likelihood, linear.output, h)

    if scheme.structure == "full":
        every = chunks(model.data, scheme.blocks, outputs * (outputs + 2 * network.size))
        return Curvature(scheme.blocks, _whole(model, scheme, every, generator)), sum(
            log_likelihoods
        )
    data, counts = model.data, torch.ones(len(model.data), device=network.device)
    if scheme.skips_rows:
        traces = torch.cat([f.diagonal.sum(1) for _, _, f in chunks(data, [], 6 * outputs)])
        kept, counts = _informative(traces, generator)
        data = data[kept]
    weighted = (
        (rows, linear, fisher.weighted(counts[rows]))
        for rows, linear, fisher in chunks(data, scheme.blocks, 6 * outputs)
    )
    parts = _blockwise(model, scheme, len(data), weighted, generator)
    return Curvature(scheme.blocks, parts), sum(log_likelihoods)


def _informative(traces: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """A sample of rows that leaves out most with little curvature, and how often each counts.

    A row that is classified with confidence adds almost nothing. The sample is unbiased.
    """
    chances = (2 * traces / traces.mean()).nan_to_num(1.0).clamp(max=1)
    kept = torch.bernoulli(chances, generator=generator).nonzero()[:, 0]
    return kept, 1 / chances[kept]


def _whole(model: Model, scheme: Scheme, chunks: Chunks, generator: torch.Generator) -> Tensor:
    network, filled = model.network, 0
    rank = len(model.data) * math.prod(network.output_shape)
    shape = (min(rank, network.size), network.size)
    total = torch.zeros(shape, dtype=torch.float64, device=network.device)
    for _, linear, fisher in chunks:
        directions = torch.stack(list(fisher.directions(scheme.probes, generator)))
        parts = [part.flatten(2) for part in linear.jacobians(scheme.blocks, directions)]
        jacobian = _finite(torch.cat(parts, 2).flatten(0, 1))
        if rank < network.size:
            total[filled : (filled := filled + len(jacobian))] = jacobian
        else:
            add_gram(total, jacobian.double())
    return total


def _blockwise(
    model: Model, scheme: Scheme, count: int, chunks: Chunks, generator: torch.Generator
) -> list[kronecker.Kronecker | kronecker.Diagonal]:
    like = torch.empty(0, dtype=precise(model.network.dtype), device=model.network.device)
    factored = scheme.structure == "kronecker"
    sums = {
        block: _Factors(block, like, count)
        if factored and block.is_layer
        else _Squares(block, like)
        for block in scheme.blocks
    }
    hidden = [block for block in scheme.blocks if block.is_layer and not block.final]
    others = [block for block in scheme.blocks if not block.is_layer]
    for rows, linear, fisher in chunks:
        for block in scheme.blocks:
            if block.is_layer:
                sums[block].add_inputs(linear, rows, fisher)
            if block.final:
                sums[block].add_fisher(fisher)
        for direction in fisher.directions(scheme.probes if hidden else 0, generator):
            for block, signal in zip(hidden, linear.signals(hidden, direction), strict=True):
                sums[block].add_signal(signal)
        for span, direction in _passes(scheme, fisher, generator) if others else ():
            for block, g in zip(others, linear.gradients(others, span, direction), strict=True):
                sums[block].add_gradients(g)  # type: ignore[union-attr]
    return [total.curvature() for total in sums.values()]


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

    def __init__(self, block: WeightBlock, like: Tensor) -> None:
        self.block, self.total = block, like.new_zeros(block.shape)

    def add_inputs(self, linear: Linearisation, rows: slice, fisher: Fisher) -> None:
        self.inputs = with_ones(self.block, linear.inputs(self.block))

    def add_fisher(self, fisher: Fisher) -> None:
        self.total += fisher.diagonal.T @ self.inputs[:, :, 0].square()

    def add_signal(self, g: Tensor) -> None:
        if g.shape[2] == 1:
            self.total += g[:, :, 0].square().mT @ self.inputs[:, :, 0].square()
            return
        for rows in budget.spans(g.shape[1], budget.BLOCK_BYTES // self.total.nbytes):
            self.add_gradients(outer(g[None, :, rows], self.inputs[:, rows])[0])

    def add_gradients(self, gradients: Tensor) -> None:
        self.total += gradients.square().sum(0)

    def curvature(self) -> kronecker.Diagonal:
        return kronecker.Diagonal(_finite(self.total))


class _Factors:
    """The Kronecker factors of one layer: the sum of ``g g.T``, and the mean of ``a a.T``.

    The mean weighs each row by the trace of its Fisher information. Positions count as further
    rows, unless the layer is pooled, when they are merged first (the *expand* and *reduce* forms
    of Eschenhagen et al. 2023).
    """

    def __init__(self, block: WeightBlock, like: Tensor, rows: int) -> None:
        self.block, self.dtype, self.rows = block, like.dtype, rows
        self.units, self.columns = (
            like.new_zeros(block.shape[0], *[width] * (1 + is_dense))
            for width, is_dense in zip(block.shape[1:], dense_sides(block), strict=True)
        )
        if block.shape[2] <= _NARROW:
            self.columns = self.columns.double()
        self.count, self.stride = 0.0, 0

    def add_inputs(self, linear: Linearisation, rows: slice, fisher: Fisher) -> None:
        block = self.block
        if not self.stride:
            positions = 1 if block.pooled else linear.inputs(block, slice(1)).shape[2]
            enough = max(_POSITIONS, 100 * block.shape[2])
            self.stride = max(1, min(positions, self.rows * positions // enough))
        keep = slice(-rows.start % self.stride, None, self.stride)
        if keep.start < rows.stop - rows.start:
            a = with_ones(block, linear.inputs(block, keep))
            a = a.mean(2, keepdim=True) if block.pooled else a
            traces = fisher[keep].diagonal.sum(1) + 1e-20
            self._add(self.columns, (a * traces.sqrt()[:, None, None]).flatten(1, 2))
            self.count += float(traces.sum()) * a.shape[2]

    def add_fisher(self, fisher: Fisher) -> None:
        self.units += fisher.summed() if self.units.ndim == 3 else fisher.diagonal.sum(0)

    def add_signal(self, g: Tensor) -> None:
        self._add(self.units, g.sum(2) if self.block.pooled else g.flatten(1, 2))

    def curvature(self) -> kronecker.Kronecker:
        units, columns = (
            _finite(symmetric(f) if f.ndim == 3 else f) for f in (self.units, self.columns)
        )
        return kronecker.Kronecker(units, columns / self.count, self.dtype)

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
