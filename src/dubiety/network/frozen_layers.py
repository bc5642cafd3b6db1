"""Finding the layers that no random weight reaches, so that they run once for all draws."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from dubiety import data
from dubiety.data import Inputs
from dubiety.errors import InputError
from dubiety.network import input_gradients
from dubiety.network.layout import Layout
from dubiety.network.reference import Reference

_SCALARS = (type(None), bool, int, float, str)


def holder(reference: Reference, layout: Layout) -> str | None:
    """The name of the smallest layer with all the random weights, if others lie outside it."""
    paths = zip(*(slot.name.split(".")[:-1] for slot in layout), strict=False)
    name = ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, paths))
    outside = any(not other.startswith(f"{name}.") for other in reference.parameters)
    return name if name and outside and _takes_hooks(reference) else None


class Shell(nn.Module):
    """The layer `name` of `module`, alone, with the names that its parameters have there."""

    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__()
        *path, last = name.split(".")
        parent: nn.Module = self
        for part in path:
            parent.add_module(part, nn.Module())
            parent = parent.get_submodule(part)
        parent.add_module(last, module.get_submodule(name))
        self._layer_name = name

    def forward(self, x: Tensor) -> Any:
        return self.get_submodule(self._layer_name)(x)


class _Arrived(Exception):
    """Ends a forward pass early."""


def features(reference: Reference, name: str, x: Inputs) -> Tensor:
    """What the layer `name` is given, which must be one tensor with a row for each of `x`."""

    def stop(_: nn.Module, args: Any, kwargs: Any) -> None:
        raise _Arrived(*args, *kwargs.values())

    layer, given = reference.module.get_submodule(name), tuple[Any, ...]()
    with (
        torch.set_grad_enabled(input_gradients.wanted(x)),
        reference.holding(Layout({}), torch.empty(0)),
        layer.register_forward_pre_hook(stop, prepend=True, with_kwargs=True),
    ):
        try:
            reference.call(x)
        except _Arrived as arrival:
            given = arrival.args
    if (
        len(given) != 1
        or not isinstance(given[0], Tensor)
        or given[0].shape[:1] != (data.count(x),)
    ):
        raise InputError(f"The layer {name} is not given one tensor with a row for each row of X.")
    return given[0].clone()  # a view would keep all that it was cut from


def makes_output(reference: Reference, name: str, x: Inputs) -> bool:
    """Whether the output is the very memory that the layer `name` returns, untouched.

    Equal values would not show that: an offset or a clamp may do nothing to these few rows.
    """
    returned: list[Tensor] = []

    def mark(_: nn.Module, args: Any, output: Any) -> Any:
        if not isinstance(output, Tensor):
            return None
        wide = torch.promote_types(output.dtype, torch.float32)  # so `.float()` makes no copy
        returned.append(output.to(wide).clone(memory_format=torch.contiguous_format))
        return returned[-1]

    with (
        torch.inference_mode(False),
        torch.no_grad(),
        reference.lock,
        reference.module.get_submodule(name).register_forward_hook(mark),
    ):
        output = reference.call(x)
    return [(t.data_ptr(), t._version) for t in returned] == [(output.data_ptr(), 0)]


def layers(reference: Reference, layout: Layout, x: Inputs) -> list[nn.Module]:
    """The largest layers with weights whose inputs and outputs are the same for every draw."""
    if len(layout.slots) == len(reference.parameters) or not _takes_hooks(reference):
        return []
    constant: dict[nn.Module, bool] = {}

    def watch(layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        # Anything but a tensor, such as a cache of attention keys, may be changed by the call.
        plain = all(
            not leaf.requires_grad if isinstance(leaf, Tensor) else isinstance(leaf, _SCALARS)
            for leaf in tree_leaves((args, kwargs, output))
        )
        constant[layer] = constant.get(layer, True) and plain and torch.is_grad_enabled()

    with reference.lock, torch.inference_mode(False), torch.enable_grad(), ExitStack() as hooks:
        for layer in reference.module.modules():
            hooks.enter_context(layer.register_forward_hook(watch, with_kwargs=True))
        reference.call(x)

    def largest(layer: nn.Module) -> Iterator[nn.Module]:
        flags = [parameter.requires_grad for parameter in layer.parameters()]
        if constant.get(layer) and flags and not any(flags):
            yield layer
        else:
            for child in layer.children():
                yield from largest(child)

    return list(dict.fromkeys(largest(reference.module)))


class Reuse:
    """A context for each draw's pass over one batch. `layers` compute only in the first."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self._layers = layers
        self._outputs: dict[nn.Module, list[Any]] = defaultdict(list)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        before = [vars(layer).get("forward") for layer in self._layers]
        for layer in self._layers:
            known = iter(self._outputs[layer].copy())
            vars(layer)["forward"] = partial(self._call, layer, layer.forward, known)
        try:
            yield
        finally:
            for layer, forward in zip(self._layers, before, strict=True):
                del vars(layer)["forward"]
                vars(layer).update({"forward": forward} if forward else {})

    def _call(
        self, layer: nn.Module, forward: Any, known: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if (output := next(known, None)) is None:
            self._outputs[layer].append(output := forward(*args, **kwargs))
        return tree_map_only(Tensor, torch.clone, output)  # later layers may write into it


def _takes_hooks(reference: Reference) -> bool:
    return not any(isinstance(m, torch.jit.ScriptModule) for m in reference.module.modules())
