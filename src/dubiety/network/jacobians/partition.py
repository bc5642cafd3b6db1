"""Cuts the random weights into blocks, trusting a layer only where autograd bears it out."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from dubiety import data
from dubiety.data import Inputs
from dubiety.network.jacobians.layers import LayerCall, WeightBlock
from dubiety.network.jacobians.linearisation import Linearisation, outer, with_ones
from dubiety.network.network import Network
from dubiety.runtime import randomness

# A prime, so that no other axis is likely to pass for the rows.
_ROWS = 11


def partition(network: Network, x: Inputs) -> list[WeightBlock]:
    """A block for each linear or convolutional layer, and one for each other random tensor.

    A weight makes a layer if one row's gradient is exactly what the layer's calls account for.
    That fails if it is also used in some other way, as when it is tied to an embedding.
    """
    generator = randomness.seeded(0, network.device)
    weights, count = network.weights, data.count(x)
    x = data.take(x, torch.arange(_ROWS, device="cpu") * count // _ROWS)
    # Disturbed, because a layer at zero would hide the gradients of those before it.
    wobble = torch.empty_like(weights).uniform_(-0.01, 0.01, generator=generator)
    with network.reference.holding(network.layout, weights + wobble):
        layers = {block.names[0]: block for block in _layers(network, x, generator)}
    taken = {name for block in layers.values() for name in block.names}
    return [
        layers.get(slot.name) or WeightBlock((slot.name,), (1, slot.size, 1))
        for slot in network.layout
        if slot.name in layers or slot.name not in taken
    ]


def _layers(network: Network, x: Inputs, generator: torch.Generator) -> Iterator[WeightBlock]:
    slots = network.layout.slots
    matrices = [
        WeightBlock((s.name,), (1, s.shape[0], s.fan_in), "before")
        for s in slots.values()
        if len(s.shape) > 1
    ]
    linear = Linearisation(network, matrices, x)
    direction = torch.zeros_like(linear.output)
    direction[1].normal_(generator=generator)
    plain = [WeightBlock((s.name,), (1, s.size, 1)) for s in slots.values()]
    truth = dict(zip(slots, linear.gradients(plain, slice(None), direction[None]), strict=True))
    called = [block for block in matrices if linear.calls[block.names[0]]]
    try:
        gradients = linear.at_outputs(called, direction)
    except RuntimeError:  # re-entrant checkpoints keep their gradients to themselves
        return
    tolerance = max(torch.finfo(network.dtype).eps ** 0.5, network.rounding)
    for name in (block.names[0] for block in called):
        for block in _candidates(network, name, linear.calls[name]):
            a = with_ones(block, linear.inputs(block, slice(1, 2)))
            g = linear.arranged(block, gradients, direction)[:, 1:2]
            expected = torch.cat([truth[k].reshape(*block.shape[:2], -1) for k in block.names], -1)
            if _close(outer(g[None], a)[0, 0], expected, tolerance):
                pooled = _is_shared(g) or _is_shared(linear.inputs(block))
                yield _as_final(linear, block, g, direction) or replace(block, pooled=pooled)
                break


def _as_final(
    linear: Linearisation, block: WeightBlock, signal: Tensor, direction: Tensor
) -> WeightBlock | None:
    """`block` as the layer that makes the output, if it is that, given row 1's `signal`."""
    first, *others = linear.calls[block.names[0]]
    if others or block.shape[0] > 1 or not linear.is_output(first):
        return None
    for units_first in (False, True):
        final = replace(block, final=True, units_first=units_first)
        if _close(final.by_position(direction[1]), signal[0, 0], 0.01):
            return final
    return None


def _candidates(network: Network, name: str, calls: list[LayerCall]) -> Iterator[WeightBlock]:
    """The ways in which a weight might be a layer, best first."""
    slots = network.layout.slots
    slot, groups = slots[name], calls[0].groups
    axes = len(slot.shape) - 1
    leading = [torch.Size(call.shape[:-axes]).numel() for call in calls]
    if any(c.groups != groups or not n or n % _ROWS for c, n in zip(calls, leading, strict=True)):
        return
    biases = [k for k in slots if network.tensors[k] is calls[0].arguments.get("bias")]
    biases = [k for k in biases if slots[k].shape == slot.shape[:1]]
    for names in dict.fromkeys([(name, *biases), (name,)]):
        shape = (groups, slot.shape[0] // groups, slot.fan_in + len(names) - 1)
        for order in ("before", "after"):
            yield WeightBlock(names, shape, order)


def _is_shared(values: Tensor) -> bool:
    """Whether there are several positions, all with the same values, which are not zero."""
    same = _close(values, values[:, :, :1].expand_as(values), 1e-5)
    return values.shape[2] > 1 and bool(values.any()) and same


def _close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool((found - expected).norm() <= tolerance * expected.norm())
