"""A private copy of the user's module, and how it is called at other weights."""

import copy
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode

from dubiety import data
from dubiety.data import Inputs
from dubiety.errors import DubietyError, InputError, InputTypeError
from dubiety.network.layout import Layout
from dubiety.network.shared_memory import SharedMemory
from dubiety.network.weights import require_readable
from dubiety.runtime import devices


class _WithoutDropout(TorchFunctionMode):
    """Switches off functional dropout, which ignores `eval` unless its author passed the flag."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (
            args[0] if "dropout" in getattr(func, "__name__", "") else func(*args, **kwargs or {})
        )


def private_copy(module: nn.Module) -> nn.Module:
    """A copy in evaluation mode. Its parameters share storage, so none may be written in place."""
    if not isinstance(module, nn.Module):
        raise InputTypeError(f"model must be a torch.nn.Module, not {type(module).__name__}.")
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return private_copy(module.module)
    if "_orig_mod" in module._modules:  # what torch.compile wraps
        return private_copy(module.get_submodule("_orig_mod"))
    require_readable(module)
    memo: dict[int, Any] = {}
    for layer in module.modules():
        for value in [*vars(layer).values(), *layer.buffers(recurse=False)]:
            if isinstance(value, Tensor):
                device = devices.with_float64(value.device)
                if device != value.device or not value.is_leaf:  # deepcopy refuses the latter
                    memo[id(value)] = value.detach().to(device, copy=True)
    for parameter in module.parameters():
        values = parameter.detach().to(devices.with_float64(parameter.device))
        memo[id(parameter)] = nn.Parameter(values, parameter.requires_grad)
    try:
        with torch.no_grad():
            private = copy.deepcopy(module, memo).eval()
    except (TypeError, RuntimeError) as error:
        raise InputTypeError(f"The network cannot be copied: {error}") from error
    for ours, theirs in zip(private.parameters(), module.parameters(), strict=True):
        ours.requires_grad_(theirs.requires_grad)  # TorchScript's copy drops the flag
    return private


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def places(module: nn.Module) -> dict[str, tuple[Any, str]]:
    """Each layer's parameters by name, as a table and a key. A tied one has several places."""
    return {
        f"{prefix}.{key}".lstrip("."): (layer._parameters, key)
        for prefix, layer in module.named_modules()
        for key, tensor in layer._parameters.items()
        if tensor is not None
    }


def untie(module: nn.Module, names: Iterable[str]) -> None:
    """Give the named places of a private `module` parameters that no other place holds."""
    held = places(module)
    for table, key in (held[name] for name in names if name in held):
        if sum(other[k] is table[key] for other, k in held.values()) > 1:
            table[key] = nn.Parameter(table[key].detach(), table[key].requires_grad)


def with_tensors(module: nn.Module, tensors: Mapping[str, Tensor], problem: str) -> nn.Module:
    """A private copy that holds `tensors`. If they do not fit, that is the `problem`."""
    module = private_copy(module)
    own = tensors_of(module)
    for name in sorted(own.keys() | tensors.keys()):
        here, there = (tuple(t[name].shape) if name in t else "absent" for t in (own, tensors))
        if here != there:
            raise InputError(f"{problem}: {name} is {here} here and {there} there.")
        own[name].data = tensors[name].to(own[name].device)
    return module


def along(output: Tensor, direction: Tensor) -> Tensor:
    """The number whose gradient is the pull-back of `direction`.

    Handing autograd the direction itself makes it import SymPy, which takes most of a second.
    """
    with torch.enable_grad():
        return (output * direction.clone()).sum()  # one made in inference mode cannot be kept


class Reference:
    """Calls a private `module`, at any weights.

    Normalisation layers keep running statistics for each chain: draw ``s`` uses those of chain
    ``s % chains``.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.parameters: dict[str, nn.Parameter] = dict(module.named_parameters())
        self.statistics: dict[str, Tensor] = {}  # buffer name to (chains, ...)
        self.suppress_dropout = False
        self.shared_memory = SharedMemory(self.parameters.values())
        self.trained: set[Tensor] = set()  # the parameters whose values are no longer the user's
        self.norms = {
            name: layer
            for name, layer in module.named_modules()
            if isinstance(layer, _NormBase) and layer.track_running_stats
            if layer.weight is None or layer.weight.requires_grad  # a frozen one keeps its own
        }
        self._recurrent = [layer for layer in module.modules() if isinstance(layer, nn.RNNBase)]
        self.lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock())

    def call(self, x: Inputs) -> Tensor:
        """The module's output at the weights that it holds."""
        return self.call_in_place(data.each(torch.clone, x))  # `forward` may overwrite its input

    def call_in_place(self, x: Inputs) -> Tensor:
        self.shared_memory.require_unchanged(quickly=True)
        torch.clear_autocast_cache()  # it would give this draw the last one's rounded weights
        try:
            with devices.without_autocast(), self.dropout_mode(), self._differentiable():
                if isinstance(x, dict):
                    output = self.module(**x)
                else:
                    output = self.module(*x) if isinstance(x, tuple) else self.module(x)
        except (DubietyError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
            raise InputError(f"The network cannot take X, {data.describe(x)}: {error}") from error
        return _prediction(output)

    @contextmanager
    def holding(self, layout: Layout, weights: Tensor, draw: int = 0) -> Iterator[None]:
        """Point the module at one weight vector ``(D,)``."""
        with self.lock:
            before = {name: self.parameters[name].data for name in layout.slots}
            for name, tensor in layout.unflatten(weights.detach()).items():
                self.parameters[name].data = tensor.to(before[name].dtype)
            for name, stack in self.statistics.items():
                self.module.get_buffer(name).data = stack[draw % len(stack)]
            try:
                yield
            finally:
                for name, tensor in before.items():
                    self.parameters[name].data = tensor

    @contextmanager
    def estimating_statistics(self, chains: int) -> Iterator[None]:
        """Let normalisation layers use each batch, and follow it with their running statistics."""
        for prefix, layer in self.norms.items():
            for name, buffer in layer.named_buffers(prefix):
                if buffer.is_floating_point():
                    self.statistics[name] = buffer.expand(chains, *buffer.shape).clone()
            layer.train()
        try:
            yield
        finally:
            self.freeze_statistics()

    def freeze_statistics(self) -> None:
        for layer in self.norms.values():
            layer.eval()

    @property
    def is_estimating(self) -> bool:
        return any(layer.training for layer in self.norms.values())

    @property
    def shares_statistics(self) -> bool:
        """Whether normalisation layers treat every draw alike."""
        return not self.is_estimating and all(len(s) == 1 for s in self.statistics.values())

    @property
    def running(self) -> list[Any]:
        """What a forward pass changes, for a checkpoint."""
        counters = [layer.num_batches_tracked for layer in self.norms.values()]
        return [*self.statistics.values(), *counters]

    @contextmanager
    def _differentiable(self) -> Iterator[None]:
        """cuDNN's recurrent layers go backwards only in training mode, and want flat weights."""
        layers = [layer for layer in self._recurrent if next(layer.parameters()).is_cuda]
        before = [(layer.training, layer.dropout) for layer in layers]
        for layer in layers:
            layer.flatten_parameters()
            layer.training, layer.dropout = True, layer.dropout * layer.training
        try:
            yield
        finally:
            for layer, settings in zip(layers, before, strict=True):
                layer.training, layer.dropout = settings

    def dropout_mode(self) -> AbstractContextManager[Any]:
        return _WithoutDropout() if self.suppress_dropout else nullcontext()


def _prediction(output: Any) -> Tensor:
    """The module's `output`; of a mapping, such as Hugging Face's, its logits or only tensor."""
    if isinstance(output, Mapping):
        names = [name for name, value in output.items() if isinstance(value, Tensor)]
        if "logits" not in names and len(names) != 1:
            raise InputTypeError(
                f"The network returns {', '.join(map(str, names)) or 'no tensor'}, and none is "
                "called logits. It must return one tensor, or name the one that is meant."
            )
        return output["logits" if "logits" in names else names[0]]
    if not isinstance(output, Tensor):
        raise InputTypeError(f"The network returns a {type(output).__name__}, not a tensor.")
    return output
