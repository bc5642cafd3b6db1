"""Watches one forward pass to learn a module's structure, however its `forward` is written."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Functions of each value alone, by their names in `torch.nn.functional` or `torch`.
_ACTIVATIONS = {"relu", "tanh", "gelu", "silu", "erf", "sigmoid", "leaky_relu", "elu", "selu"}
_ACTIVATIONS |= {"celu", "softplus", "softsign", "mish", "hardtanh", "hardswish", "sin", "cos"}
# Calls that keep every value, in order.
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"}
# Calls that only pick and arrange values.
_ROUTES = {"__getitem", "select", "cat", "concat", "hstack", "column_stack", "stack", "clone"}
_VIEWS = {"__get__", "__getitem__", "t", "transpose", "permute", "expand", "split", "chunk"}
# Calls that look at a tensor but not at its values.
_QUERIES = {"__get__", "size", "dim", "numel", "__len__"}


@dataclass(frozen=True)
class DenseLayer:
    """``activation(x @ weight.T + bias)``, with tensors given by their parameter names."""

    weight: str
    bias: str | None
    inputs: int
    units: int
    activation: str | None = None
    settings: tuple[Any, ...] = ()  # the activation's further arguments, such as a slope
    options: tuple[tuple[str, Any], ...] = ()  # and those given by name


@dataclass(frozen=True)
class Structure:
    """What a forward pass showed."""

    first: DenseLayer | None  # the linear layer that alone reads the input
    last: DenseLayer | None  # the linear layer whose result is the output
    heads: tuple[DenseLayer, ...]  # the linear layers whose results are arranged into the output
    dense: tuple[DenseLayer, ...]  # every layer, if the module is nothing but a dense stack
    final_operation: str | None
    values_per_row: int  # how many numbers the pass computes
    widest: int  # and the most that one call does
    before: dict[str, int]  # and how many before each parameter's first use


@dataclass
class _Call:
    name: str
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    reads: list[int]  # the values read, as identities
    result: int
    size: int  # of its result, unless that is a view


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | tuple | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self._alive: list[Any] = []  # so that no identity is used twice
        self._aliases: dict[int, int] = {}

    def value(self, tensor: Tensor) -> int:
        """The identity of a tensor's values, which reshaping keeps."""
        return self._aliases.get(id(tensor), id(tensor))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        result = func(*args, **options)
        name = getattr(func, "__name__", "").removeprefix("special_")
        self._alive.append((args, options, result))
        idle = result is args[0] if name in {"dropout", "to", "float", "double"} and args else False
        if name in _RESHAPES and args:
            self._aliases[id(result)] = self.value(args[0])
        elif not idle and (name not in _QUERIES or isinstance(result, Tensor)):
            reads = [self.value(tensor) for tensor in tensors_in((args, options))]
            size = sum(tensor.numel() for tensor in tensors_in(result) if name not in _VIEWS)
            call = _Call(name.rstrip("_"), args, options, reads, self.value(result), size)
            self.calls.append(call)
        return result


def trace(call: Callable[[Any], Tensor], x: Any, parameters: Mapping[str, Tensor]) -> Structure:
    """Run ``call(x)`` and describe it in terms of the named `parameters`."""
    with torch.no_grad(), _Recorder() as recorder:
        output = call(x)
    calls, names = recorder.calls, {id(tensor): name for name, tensor in parameters.items()}
    uses = Counter(value for call in calls for value in call.reads)
    produced = recorder.value(output)

    def linear(call: _Call) -> DenseLayer | None:
        """The layer, if `call` is a plain one with parameters of its own and a row to a row."""
        if call.name != "linear" or call.options or call.arguments[1].ndim != 2:
            return None
        if any(value not in names or uses[value] > 1 for value in call.reads[1:]):
            return None
        units, inputs = call.arguments[1].shape
        if call.arguments[0].numel() != len(output) * inputs:
            return None
        if len(call.reads) > 2 and call.arguments[2].shape != (units,):
            return None
        bias = names[call.reads[2]] if len(call.reads) > 2 else None
        return DenseLayer(names[call.reads[1]], bias, inputs, units)

    readers = [call for call in calls if id(x) in call.reads]
    writers = [call for call in calls if produced in (call.result, *call.reads)]
    sources = _sources(calls, produced)
    heads = [layer for call in sources if (layer := linear(call))]
    computed, before = 0, dict[str, int]()
    for step in calls:
        before = {names[v]: computed // len(output) for v in step.reads if v in names} | before
        computed += step.size
    return Structure(
        first=linear(readers[0]) if len(readers) == 1 else None,
        last=linear(writers[0]) if len(writers) == 1 else None,
        heads=tuple(heads) if len(heads) == len(sources) else (),
        dense=_dense_stack(calls, id(x), produced, linear),
        final_operation=sources[0].name if len({call.name for call in sources}) == 1 else None,
        values_per_row=max(1, computed // len(output)),
        widest=max([1, *(call.size // len(output) for call in calls)]),
        before=before,
    )


def _sources(calls: list[_Call], output: int) -> list[_Call]:
    """The calls that computed the output's values, looking past those that only route them."""
    wanted, sources = {output}, []
    for call in reversed(calls):
        if call.result in wanted:
            wanted.remove(call.result)
            if call.name in _ROUTES:
                wanted.update(call.reads)
            else:
                sources.append(call)
    return sources


def _dense_stack(
    calls: list[_Call], value: int, output: int, linear: Callable[[_Call], DenseLayer | None]
) -> tuple[DenseLayer, ...]:
    layers: list[DenseLayer] = []
    for call in calls:
        if call.reads[:1] != [value]:
            return ()
        if layer := linear(call):
            layers.append(layer)
        elif call.name in _ACTIVATIONS and layers and not layers[-1].activation:
            options = tuple(item for item in call.options.items() if item[0] != "inplace")
            layers[-1] = replace(
                layers[-1], activation=call.name, settings=call.arguments[1:], options=options
            )
        else:
            return ()
        value = call.result
    return tuple(layers) if layers and value == output and not layers[-1].activation else ()
