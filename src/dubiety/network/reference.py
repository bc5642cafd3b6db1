"""The reference path: a private copy of the user's module, run by ordinary autograd."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping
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


class _WithoutDropout(TorchFunctionMode):
    """Switches off functional dropout, which ignores `eval` unless its author passed the flag."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (
            args[0] if "dropout" in getattr(func, "__name__", "") else func(*args, **kwargs or {})
        )


def private_copy(module: nn.Module) -> nn.Module:
    """A copy in evaluation mode. Its parameters share storage, so none may be written in place."""
    memo: dict[int, Any] = {}
    for parameter in module.parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise InputError("The network has lazy layers; call it once before fitting.")
        memo[id(parameter)] = nn.Parameter(parameter.detach(), parameter.requires_grad)
    for layer in module.modules():
        for value in [*vars(layer).values(), *layer.buffers(recurse=False)]:
            if isinstance(value, Tensor) and not value.is_leaf:  # deepcopy refuses these
                memo[id(value)] = value.detach().clone()
    try:
        with torch.no_grad():
            private = copy.deepcopy(module, memo).eval()
    except (TypeError, RuntimeError) as error:
        raise InputTypeError(f"The network cannot be copied: {error}") from error
    for ours, theirs in zip(private.parameters(), module.parameters(), strict=True):
        ours.requires_grad_(theirs.requires_grad)  # TorchScript's copy drops the flag
    return private


class Reference:
    """Runs `module` at a stack of weights ``(S, D)``, one draw at a time.

    Normalisation layers keep running statistics for each chain: draw ``s`` uses those of chain
    ``s % chains``.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.parameters: dict[str, nn.Parameter] = dict(module.named_parameters())
        self.statistics: dict[str, Tensor] = {}  # buffer name to (chains, ...)
        self.suppress_dropout = False
        self._norms = {
            name: layer
            for name, layer in module.named_modules()
            if isinstance(layer, _NormBase) and layer.track_running_stats
        }
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def call(self, x: Inputs) -> Tensor:
        """The module's output at the weights that it holds."""
        return self.call_in_place(data.each(torch.clone, x))  # `forward` may overwrite its input

    def call_in_place(self, x: Inputs) -> Tensor:
        try:
            with self.dropout_mode():
                if isinstance(x, dict):
                    output = self.module(**x)
                else:
                    output = self.module(*x) if isinstance(x, tuple) else self.module(x)
        except (DubietyError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
            raise InputError(f"The network cannot take X, {data.describe(x)}: {error}") from error
        if isinstance(output, Mapping) and "logits" in output:
            output = output["logits"]
        if not isinstance(output, Tensor):
            raise InputTypeError(f"The network returns a {type(output).__name__}, not a tensor.")
        return output

    @contextmanager
    def holding(self, layout: Layout, weights: Tensor, draw: int = 0) -> Iterator[None]:
        """Point the module at one weight vector ``(D,)``."""
        with self._lock:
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
        for prefix, layer in self._norms.items():
            for name, buffer in layer.named_buffers(prefix):
                if buffer.is_floating_point():
                    self.statistics[name] = buffer.expand(chains, *buffer.shape).clone()
            layer.train()
        try:
            yield
        finally:
            self.module.eval()

    def forward(self, layout: Layout, weights: Tensor, x: Inputs) -> Tensor:
        """Outputs ``(S, N, O)``."""
        with torch.no_grad():
            return torch.stack(self._outputs(layout, weights, x))

    def vjp(
        self, layout: Layout, weights: Tensor, x: Inputs
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Outputs ``(S, N, O)``, and the function that pulls a gradient back to the weights."""
        with torch.enable_grad():
            outputs = self._outputs(layout, weights, x)

        def pull(gradient: Tensor) -> Tensor:
            result = torch.zeros_like(weights)
            for s, output in enumerate(outputs):
                # Checkpointed layers run again here, so they must find the same weights; the
                # re-entrant kind also needs `backward` rather than `grad`.
                with self.holding(layout, weights[s], s), self.dropout_mode():
                    output.backward(gradient[s])
                    for slot in layout:
                        parameter = self.parameters[slot.name]
                        if parameter.grad is not None:
                            result[s, slot.span] = parameter.grad.to_dense().reshape(-1)
                            parameter.grad = None
            return result

        return torch.stack([output.detach() for output in outputs]), pull

    def _outputs(self, layout: Layout, weights: Tensor, x: Inputs) -> list[Tensor]:
        outputs = []
        for s, vector in enumerate(weights):
            with self.holding(layout, vector, s):
                output = self.call(x)
                outputs.append(output.reshape(data.count(x), -1).to(weights.dtype))
        return outputs

    def dropout_mode(self) -> AbstractContextManager[Any]:
        return _WithoutDropout() if self.suppress_dropout else nullcontext()
