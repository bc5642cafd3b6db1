"""The network's derivatives with respect to its weights, for one chunk of rows."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from dubiety import data
from dubiety.data import Inputs
from dubiety.network.jacobians.kinks import Widths, rounded, widths_in
from dubiety.network.jacobians.layers import LayerCall, Watcher, WeightBlock
from dubiety.network.layout import Layout
from dubiety.network.network import Network
from dubiety.network.reference import along
from dubiety.runtime import budget, randomness

# Torch's choice of attention kernel is global.
_ATTENTION = threading.RLock()
# Activations for one chunk: enough for efficient products, and near the cache in size.
_CHUNK_BYTES, _EFFICIENT_ROWS = 24 << 20, 32
_REARRANGEMENTS = {"View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "Alias"}
_REARRANGEMENTS |= {"Transpose", "Permute", "Clone", "ToCopy"}


def rows_at_once(network: Network, values_per_row: int = 0) -> int:
    """Rows for one chunk, if the caller holds `values_per_row` more numbers for each."""
    size = (network.values_per_row + values_per_row) * network.dtype.itemsize
    room = budget.for_device(_CHUNK_BYTES, network.device)
    # A large network reads all its weights for each chunk, which a few rows would not repay.
    return max(1, room // size, min(_EFFICIENT_ROWS, 8 * room // size))


@contextmanager
def _session(network: Network, gradients: bool) -> Iterator[None]:
    """Sole use of the module, at the weights that it holds."""
    reference = network.reference
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(gradients),
        reference.holding(Layout({}), torch.empty(0)),
        reference.dropout_mode(),  # checkpointed layers run again in the backward pass
    ):
        yield


def _output(network: Network, x: Inputs, widths: Widths = ()) -> Tensor:
    x = data.each(lambda part: part.clone() if part.is_inference() else part, x)
    with rounded(widths) if widths else nullcontext():
        return network.reference.call(x).reshape(data.count(x), -1).to(network.dtype)


def kink_widths(network: Network, x: Inputs) -> Widths:
    """How far to round the network's ReLUs, for rows like `x`."""
    with _session(network, True):
        return widths_in(lambda: _output(network, x))


def _wants_gradients(x: Inputs) -> bool:
    return torch.is_grad_enabled() and any(part.requires_grad for part in data.parts(x))


class Linearisation:
    """One forward pass, whose `output` is ``(N, O)``, and its derivatives for some `blocks`.

    With `widths`, the derivatives are those of the network with its ReLUs so rounded.
    Results can be differentiated with respect to inputs that require gradients.
    """

    def __init__(
        self, network: Network, blocks: Sequence[WeightBlock], x: Inputs, widths: Widths = ()
    ) -> None:
        self._widths = widths
        self._network, self._x, self._rows = network, x, data.count(x)
        self._smooth = _wants_gradients(x)
        layers = [block for block in blocks if block.is_layer]
        watcher = Watcher({block.names[0]: network.tensors[block.names[0]] for block in layers})
        with _session(network, self._smooth or not all(block.final for block in layers)), watcher:
            self._graph = _output(network, x, widths)
        self.calls = watcher.calls
        self.output = self._released(self._graph)
        if widths:
            with _session(network, self._smooth):
                self.output = _output(network, x)

    def axes(self, outputs: slice = slice(None)) -> Tensor:
        """A direction ``(K, N, O)`` along each of these `outputs`."""
        index = torch.arange(self.output.shape[1], device=self.output.device)
        return (index[outputs, None, None] == index).to(self.output).expand(-1, self._rows, -1)

    def is_output(self, call: LayerCall) -> bool:
        """Whether the output is this `call`'s result, with its values at most rearranged."""
        node = self._graph.grad_fn
        while node is not None and call.edge is not None and node is not call.edge.node:
            if node.name().partition("Backward")[0] not in _REARRANGEMENTS:
                return False
            node = node.next_functions[0][0]
        return node is not None and call.edge is not None

    def inputs(self, block: WeightBlock, keep: slice = slice(None)) -> Tensor:
        """A layer's inputs ``(groups, N[keep], positions, fan_in)``. Its bias reads a further 1."""
        assert block.rows is not None
        calls = self.calls[block.names[0]]
        groups, _, columns = block.shape
        rows = self.output[keep].shape[0]
        with torch.set_grad_enabled(self._smooth):
            parts = [call.inputs(self._rows, block.rows, keep) for call in calls]
            return self._joined(parts, groups, rows, columns + 1 - len(block.names))

    def signals(self, blocks: Sequence[WeightBlock], direction: Tensor) -> list[Tensor]:
        """The gradient of ``sum(direction * output)`` at each layer's outputs.

        Each is ``(groups, N, positions, units)``.
        """
        gradients = self.at_outputs(blocks, direction)
        return [self.arranged(block, gradients, direction) for block in blocks]

    def at_outputs(self, blocks: Sequence[WeightBlock], direction: Tensor) -> dict[Any, Any]:
        """The backward pass of `signals`: the gradient at each call's edge."""
        edges = [c.edge for b in blocks if not b.final for c in self.calls[b.names[0]] if c.edge]
        return dict(zip(edges, self._pull(self._graph, edges, direction), strict=True))

    def arranged(self, block: WeightBlock, gradients: dict[Any, Any], direction: Tensor) -> Tensor:
        """One layer's signal, from the result of `at_outputs`."""
        assert block.rows is not None
        if block.final:
            return block.by_position(direction)[None]
        parts = []
        for call in self.calls[block.names[0]]:
            if (gradient := gradients.get(call.edge)) is None:
                gradient = direction.new_zeros(call.shape)
            parts.append(call.outputs(gradient, self._rows, block.rows))
        return self._joined(parts, block.shape[0], self._rows, block.shape[1])

    def jacobians(self, blocks: Sequence[WeightBlock], directions: Tensor) -> list[Tensor]:
        """Each row's gradient ``(K, N, *shape)`` for each block, along directions ``(K, N, O)``."""
        layers = [block for block in blocks if block.is_layer]
        found = {}
        for block, g in zip(layers, self.stacked_signals(layers, directions), strict=True):
            found[block] = outer(g, with_ones(block, self.inputs(block)))
        if others := [block for block in blocks if not block.is_layer]:
            rows = [
                self.gradients(others, slice(n, n + 1), directions[:, n : n + 1])
                for n in range(self._rows)
            ]
            found |= {b: torch.stack([row[i] for row in rows], 1) for i, b in enumerate(others)}
        return [found[block] for block in blocks]

    def stacked_signals(self, blocks: Sequence[WeightBlock], directions: Tensor) -> list[Tensor]:
        """The `signals` ``(K, groups, N, positions, units)`` for directions ``(K, N, O)``."""
        each = [self.signals(blocks, direction) for direction in directions]
        return [torch.stack(signals) for signals in zip(*each, strict=True)]

    def gradients(
        self, blocks: Sequence[WeightBlock], rows: slice, directions: Tensor
    ) -> list[Tensor]:
        """Gradients ``(K, *shape)``, summed over `rows`, by a pass that suits any module."""
        network = self._network
        tensors = [network.tensors[name] for block in blocks for name in block.names]
        with _session(network, True):
            output = _output(network, data.take(self._x, rows), self._widths)
            each = [self._to_weights(output, tensors, direction) for direction in directions]
        stacks = (torch.stack(found).to(output.dtype) for found in zip(*each, strict=True))
        return [
            torch.cat([next(stacks).reshape(len(each), *b.shape[:2], -1) for _ in b.names], -1)
            for b in blocks
        ]

    def _to_weights(
        self, output: Tensor, tensors: Sequence[Tensor], direction: Tensor
    ) -> list[Tensor]:
        found: Sequence[Tensor | None] = [None] * len(tensors)
        if self._smooth:
            found = self._pull(output, tensors, direction)
        elif output.requires_grad:
            # Re-entrant checkpoints allow only a whole `backward`.
            self._network.reference.module.zero_grad()
            along(output, direction).backward(retain_graph=True)
            found = [tensor.grad for tensor in tensors]
            self._network.reference.module.zero_grad()
        pairs = zip(found, tensors, strict=True)
        return [torch.zeros_like(t) if g is None else g.to_dense() for g, t in pairs]

    def _pull(
        self, output: Tensor, sources: Sequence, direction: Tensor
    ) -> Sequence[Tensor | None]:
        if not sources or not output.requires_grad:
            return [None] * len(sources)
        with _session(self._network, self._smooth):
            return torch.autograd.grad(
                along(output, direction), sources, None, True, self._smooth, allow_unused=True
            )

    def _joined(self, parts: list[Tensor], groups: int, rows: int, width: int) -> Tensor:
        if not parts:  # a branch that these rows did not take
            return self.output.new_zeros(groups, rows, 1, width)
        joined = parts[0] if len(parts) == 1 else torch.cat(parts, 2)
        return self._released(joined).to(self.output.dtype)

    def _released(self, tensor: Tensor) -> Tensor:
        return tensor if self._smooth else tensor.detach()


def with_ones(block: WeightBlock, inputs: Tensor) -> Tensor:
    """A layer's `inputs`, with the column that its bias reads."""
    if len(block.names) == 1:
        return inputs
    ones = inputs.new_ones((*inputs.shape[:-1], 1))
    if inputs.stride(-1) == 1:
        return torch.cat([inputs, ones], -1)
    return torch.cat([inputs.movedim(3, 1), ones.movedim(3, 1)], 1).movedim(1, 3)  # no transposing


def outer(signals: Tensor, inputs: Tensor) -> Tensor:
    """Each row's gradient ``(K, N, groups, units, columns)``, from a layer's two sides."""
    return torch.einsum("kgntu,gntc->knguc", signals, inputs)


def input_gradients(network: Network, x: Tensor, outputs: int | None) -> Tensor:
    """Each row's gradient, with respect to `x`, of a random sum of the first `outputs`."""
    with _session(network, True):
        x = x.detach().clone().requires_grad_()
        output = _output(network, x.clone())[:, :outputs]
        weights = randomness.normal(output.detach(), randomness.seeded(0, x.device)).sign()
        along(output, weights).backward()
        network.reference.module.zero_grad()
    return torch.zeros_like(x) if x.grad is None else x.grad


def tangents(
    network: Network, x: Inputs, changes: Mapping[str, Tensor], widths: Widths = ()
) -> Tensor:
    """``J @ change``, ``(S, N, O)``, for `changes` ``(S, *shape)`` to the named tensors."""
    smooth = _wants_gradients(x)
    with _session(network, True), _ATTENTION, sdpa_kernel(SDPBackend.MATH):
        tensors = [network.tensors[name] for name in changes]
        steps = [
            [c.to(t.dtype, copy=True) for c, t in zip(step, tensors, strict=True)]
            for step in zip(*changes.values(), strict=True)
        ]
        with suppress(RuntimeError):
            if push := _transposed(_output(network, x, widths), tensors, smooth):
                return torch.stack([push(step) for step in steps])
        with torch.set_grad_enabled(smooth):
            return torch.stack([_difference(network, x, tensors, step, widths) for step in steps])


def _transposed(
    output: Tensor, tensors: Sequence[Tensor], smooth: bool
) -> Callable[[list[Tensor]], Tensor] | None:
    """The backward pass differentiated again, if the module's operations allow that."""
    direction = randomness.normal(output, randomness.seeded(0, output.device)).requires_grad_()
    pulled = torch.autograd.grad(output, tensors, direction, create_graph=True, allow_unused=True)
    live = {i: g.to_dense() for i, g in enumerate(pulled) if g is not None}

    def push(step: list[Tensor] | Mapping[int, Tensor]) -> Tensor:
        steps = [step[i] for i in live]
        return torch.autograd.grad(list(live.values()), direction, steps, True, smooth)[0]

    # A backward pass that leaves autograd loses terms silently, but then fails this identity.
    expected = sum(float(g.detach().double().square().sum()) for g in live.values())
    found = (push({i: g.detach() for i, g in live.items()}) * direction).detach().double().sum()
    return push if abs(float(found) - expected) <= 3e-2 * expected else None


def _difference(
    network: Network, x: Inputs, tensors: Sequence[Tensor], step: list[Tensor], widths: Widths
) -> Tensor:
    """A central difference, for a module that cannot be differentiated twice."""
    before = [tensor.data for tensor in tensors]
    size, length = (max(float(t.abs().max()) for t in group) or 1.0 for group in (before, step))
    width = max(torch.finfo(network.dtype).eps, network.rounding / 8) ** (1 / 3) * size / length
    ends = []
    try:
        for sign in (1, -1):
            for tensor, value, change in zip(tensors, before, step, strict=True):
                tensor.data = value.add(change, alpha=sign * width)
            ends.append(_output(network, x, widths))
    finally:
        for tensor, value in zip(tensors, before, strict=True):
            tensor.data = value
    return (ends[0] - ends[1]) / (2 * width)
