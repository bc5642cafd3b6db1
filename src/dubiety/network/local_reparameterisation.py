"""Local reparameterisation (Kingma et al. 2015): noise on a layer's outputs, not its weights."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dubiety import data
from dubiety.network.layout import Slot
from dubiety.network.network import Network


class _Uses(TorchFunctionMode):
    """Counts the calls that compute something from each tensor, and notes the linear ones."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[int] = Counter()
        self.linear: dict[int, int] = {}  # a weight, to the number of vectors that it multiplied

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor | tuple) and not isinstance(result, torch.Size):
            for value in (*args, *(kwargs or {}).values()):
                self.counts.update(map(id, value if isinstance(value, list | tuple) else [value]))
        if func is functional.linear and len(args) > 1:
            self.linear[id(args[1])] = args[0].shape[:-1].numel()
        return result


class Local:
    """The `Linear` layers whose weights meet each row once, and are used for nothing else.

    For them, a draw of independent normal weights for each row is the same as normal noise on the
    outputs. Layers that share weights across positions, such as convolutions, do not qualify.
    """

    def __init__(self, network: Network) -> None:
        self.network = network.plain()  # which runs every hook, for each draw
        self._module = network.reference.module
        with torch.no_grad(), _Uses() as uses:
            network.reference.call(network.example)
        slots = {id(network.tensors[slot.name]): slot for slot in network.layout}
        once = {key for key in slots if uses.counts[key] == 1}
        once &= {key for key, rows in uses.linear.items() if rows == data.count(network.example)}
        self._layers = {
            layer: slots[id(layer.weight)]
            for layer in self._module.modules()
            if type(layer) is nn.Linear and id(layer.weight) in once
        }

    @property
    def slots(self) -> list[Slot]:
        return list(self._layers.values())

    @contextmanager
    def perturbing(self, variance: Tensor, noise: Callable[..., Tensor]) -> Iterator[Tensor]:
        """Add the noise of weights with `variance` ``(D,)`` to what `network` computes.

        After the block, the yielded tensor holds the gradient with respect to `variance`.
        """
        leaves: dict[nn.Module, Tensor] = {
            layer: variance[slot.span].view(slot.shape).detach().requires_grad_()
            for layer, slot in self._layers.items()
        }
        drawn: dict[nn.Module, Tensor] = {}  # kept, because a checkpointed layer runs twice

        def perturb(layer: nn.Module, args: Any, kwargs: Any, output: Tensor) -> Tensor:
            x = args[0] if args else kwargs["input"]
            if layer not in drawn:
                drawn[layer] = noise(*output.shape)
            spread = functional.linear(x.square(), leaves[layer]).add_(1e-24).sqrt()
            return torch.addcmul(output, spread, drawn[layer])

        gradient = torch.zeros_like(variance)
        with ExitStack() as hooks:
            hooks.enter_context(self._module.register_forward_pre_hook(lambda *_: drawn.clear()))
            for layer in leaves:
                hooks.enter_context(
                    layer.register_forward_hook(perturb, with_kwargs=True, prepend=True)
                )
            yield gradient
        for layer, slot in self._layers.items():
            if (found := leaves[layer].grad) is not None:
                gradient[slot.span] = found.reshape(-1)
