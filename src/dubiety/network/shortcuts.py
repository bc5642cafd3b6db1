"""The faster ways to run a network. Each is used only once it has matched the loop."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from dubiety.data import Inputs
from dubiety.errors import InputError
from dubiety.network import frozen_layers, probing
from dubiety.network.batched import Batched
from dubiety.network.compiled.dense import Dense, supports
from dubiety.network.layout import Layout
from dubiety.network.paths import Compiled, Looped
from dubiety.runtime import randomness

if TYPE_CHECKING:
    from dubiety.network.network import Network

# Beyond this many weights, BLAS overtakes the kernel.
_KERNEL_WEIGHTS = 150_000


@dataclass(eq=False)
class Shortcuts:
    """Those of a `network` that has none itself. Each is looked for when it is first wanted."""

    network: "Network"

    @cached_property
    def compiled(self) -> Compiled | None:
        network = self.network
        tensors, example, layers = network.tensors, network.example, network.structure.dense
        held = {name: t for name, t in tensors.items() if name not in network.layout.slots}
        whole = Layout(held | {name: tensors[name] for name in network.layout.slots})
        native = all(t.is_cpu and t.dtype == network.dtype for t in tensors.values())
        if not (native and supports(layers) and whole.size <= _KERNEL_WEIGHTS):
            return None
        if not isinstance(example, Tensor) or example.ndim < 2:
            return None
        fixed = Layout(held).flatten(held) if held else None
        path = Compiled(Dense(layers, whole, network.dtype), fixed)
        x = randomness.normal(example, randomness.seeded(0))
        return path if self._is_right(path.vjp, x) else None

    @cached_property
    def batched(self) -> Batched | None:
        network = self.network
        path = Batched(network.reference, network.layout, network.cost.is_dense_on_gpu)
        is_right, path.strict = self._is_right(path.vjp), False
        return path if is_right else None

    @cached_property
    def fixed_layers(self) -> list[nn.Module]:
        """The layers that need to run only once for all draws."""
        reference, layout = self.network.reference, self.network.layout
        layers = frozen_layers.layers(reference, layout, self.network.example)
        return layers if layers and self._is_right(Looped(reference, layout, layers).vjp) else []

    @cached_property
    def head(self) -> "tuple[str, Network] | None":
        """The layer that holds every random weight and makes the output: its name and network."""
        network, reference = self.network, self.network.reference
        name = frozen_layers.holder(reference, network.layout)
        if name is None or any(k.startswith(f"{name}.") or k == name for k in reference.norms):
            return None
        try:
            if not frozen_layers.makes_output(reference, name, network.example):
                return None
            x = frozen_layers.features(reference, name, network.example)
            with torch.inference_mode(False):
                head = type(network)(frozen_layers.Shell(reference.module, name), x.clone())
        except InputError:
            return None
        if list(head.layout.slots) != list(network.layout.slots):
            return None
        head.layout, head.structure = network.layout, replace(head.structure, first=None)
        is_right = self._is_right(lambda weights, _: head.vjp(weights, head.cast(x)))
        return (name, head) if is_right else None

    def _is_right(self, vjp: probing.Vjp, x: Inputs | None = None) -> bool:
        """Whether `vjp` agrees with the loop, at other weights than the stored ones."""
        network = self.network
        generator, own = randomness.seeded(0, network.device), network.weights
        draws = 2 if own.numel() < 1 << 22 else 1  # a second would double a large head's memory
        weights = own + (0.01 + 0.3 * own.abs()) * randomness.normal(own, generator, draws)
        loop = Looped(network.reference, network.layout)
        x = network.example if x is None else x
        return probing.matches(vjp, loop.vjp, weights, x, max(1e-4, network.rounding))
