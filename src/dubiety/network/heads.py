"""Finding the layers that make a network's output."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dubiety import data
from dubiety.data import Inputs
from dubiety.network.reference import Reference, places
from dubiety.network.trace import DenseLayer, tensors_in

if TYPE_CHECKING:
    from dubiety.network.network import Network

# Calls that take only a type or a shape from their second argument.
_CONVERSIONS = {"to", "type_as", "expand_as", "view_as", "reshape_as"}


def routes(network: "Network") -> dict[DenseLayer, Tensor]:
    """The linear layers that make the output, each with the output column of each unit.

    A unit that is dropped has -1. The result is empty unless each column is one unit's value.
    """
    heads, slots = network.structure.heads, network.layout.slots
    if last := network.structure.last:
        return {last: torch.arange(last.units, device=network.device)}
    if not heads or any(head.bias not in slots for head in heads):
        return {}
    # Add a different whole number to each unit's bias, and see where it comes out.
    weights, sizes = network.weights.repeat(2, 1), [head.units for head in heads]
    labels = torch.arange(1, sum(sizes) + 1, device=network.device)
    for head, marks in zip(heads, labels.split(sizes), strict=True):
        weights[1, slots[str(head.bias)].span] += marks
    plain, marked = network.plain().forward(weights, network.example)
    found = ((marked - plain)[..., None] - labels).abs().amax(0) < 1e-2  # (columns, units)
    if (found.sum(1) != 1).any() or (found.sum(0) > 1).any():
        return {}
    columns = found.long().argmax(0).where(found.any(0), -1)
    return dict(zip(heads, columns.split(sizes), strict=True))


def last_layer(reference: Reference, x: Inputs) -> list[str]:
    """The trainable tensors of the layers that reach the output through no other trainable layer.

    A tied tensor has the name that it goes by in such a layer.
    """
    with reference.lock, _untied(reference.module) as tensors:
        free = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
        matrices = {name: tensor for name, tensor in free.items() if tensor.ndim > 1} or free
        x = data.each(torch.clone, x)
        with torch.no_grad(), _Flow(matrices, x) as flow:
            output = reference.call_in_place(x)
        found = flow.last(output) or _reaching(reference, matrices, x)[-1:]
    owners = {_owner(name) for name in found}
    return [name for name in free if _owner(name) in owners]


class _Flow(TorchFunctionMode):
    """Follows which `matrices` each value was computed from, and which of them came last."""

    def __init__(self, matrices: Mapping[str, Tensor], x: Inputs) -> None:
        super().__init__()
        self._latest: dict[int, set[str]] = defaultdict(set)
        self._earlier: dict[int, set[str]] = defaultdict(set)
        self._latest.update({id(tensor): {name} for name, tensor in matrices.items()})
        self._from_rows = {id(part) for part in data.parts(x)}
        self._alive: list[Tensor] = []  # so that no identity is used twice

    def last(self, output: Tensor) -> list[str]:
        latest = self._latest[id(output)]
        return sorted(latest - self._earlier[id(output)] or latest)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        reads = [id(t) for t in tensors_in(args[:1] if name in _CONVERSIONS else (args, kwargs))]
        written = list(tensors_in(args[0] if name == "__setitem__" else result))
        if args and any(t is args[0] and t._base is not None for t in written):
            written.append(args[0]._base)  # a write into a view is one into its base
            reads.append(id(args[0]._base))
        latest = set[str]().union(*(self._latest[value] for value in reads))
        earlier = set[str]().union(*(self._earlier[value] for value in reads))
        weights = [v for v in reads if v not in self._from_rows and self._latest[v]]
        if self._from_rows.intersection(reads):
            self._from_rows.update(map(id, written))
            if weights:  # here they meet the rows
                earlier |= set[str]().union(*(self._latest[v] for v in reads if v != weights[-1]))
                latest = self._latest[weights[-1]]
        for tensor in written:
            self._latest[id(tensor)], self._earlier[id(tensor)] = latest, earlier
        self._alive += written
        return result


def _reaching(reference: Reference, tensors: Mapping[str, Tensor], x: Inputs) -> list[str]:
    """Those that get a gradient. Of TorchScript, whose calls cannot be watched, that is all."""
    with torch.inference_mode(False), torch.enable_grad():
        total = reference.call(x).sum()
        if not total.requires_grad:
            return list(tensors)
        found = torch.autograd.grad(total, list(tensors.values()), allow_unused=True)
    return [name for name, gradient in zip(tensors, found, strict=True) if gradient is not None]


@contextmanager
def _untied(module: nn.Module) -> Iterator[dict[str, Tensor]]:
    """A block in which each layer that holds a tied tensor has its own, under its own name."""
    primary, held = dict(module.named_parameters()), places(module)
    aliases = [(t, key, t[key]) for name, (t, key) in held.items() if name not in primary]
    for table, key, tensor in aliases:
        table[key] = nn.Parameter(tensor.detach(), tensor.requires_grad)
    try:
        yield dict(module.named_parameters())
    finally:
        for table, key, tensor in aliases:
            table[key] = tensor


def _owner(name: str) -> str:
    return f".{name}".rpartition(".")[0].partition(".parametrizations.")[0]
