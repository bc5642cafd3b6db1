"""A network at fixed draws, as plain modules that `torch.export` can trace."""

import copy
from abc import abstractmethod
from functools import partial

import torch
from torch import Tensor, nn

from dubiety import data
from dubiety.data import Inputs
from dubiety.network import dropout
from dubiety.network.batched import Batched
from dubiety.network.frozen_layers import Reuse
from dubiety.network.layout import Layout
from dubiety.network.network import Network
from dubiety.network.reference import Reference
from dubiety.runtime.held import Held


class Standalone(nn.Module):
    """A frozen copy of the `network`'s module, at `weights` ``(D,)`` or else at its own."""

    def __init__(self, network: Network, weights: Tensor | None = None) -> None:
        super().__init__()
        reference = network.reference
        reference.shared_memory.require_unchanged()
        with reference.holding(network.layout, network.weights if weights is None else weights):
            self.module = copy.deepcopy(reference.module).requires_grad_(False)
        for parameter in self.module.parameters():
            parameter.data = parameter.data.clone()  # they were views of one vector
        self._suppress_dropout = reference.suppress_dropout

    def train(self, mode: bool = True) -> "Standalone":
        return super().train(False)

    def reference(self) -> Reference:
        """Made for each call, because export swaps the parameters for its own."""
        reference = Reference(self.module)
        reference.suppress_dropout = self._suppress_dropout
        return reference


class _Stacked(Standalone):
    """Outputs ``(S, N, O)``, for the draws along the first axis of each of `stacks`."""

    def __init__(self, network: Network, weights: Tensor | None, stacks: dict[str, Tensor]) -> None:
        super().__init__(network, weights)
        self.stacks, self._dtype = Held(stacks), network.dtype
        self._batches = bool(network.shortcuts and network.shortcuts.batched)
        # For convolutions, embeddings and others, vmap fixes an exported graph's number of rows.
        self._batches_any_rows = _is_linear(self.module)
        self._fixed: list[str] = []

    def forward(self, x: Inputs) -> Tensor:
        stacks, one = self.stacks.value, partial(self._one, self.reference(), x)
        if self._batches and (self._batches_any_rows or not torch.compiler.is_exporting()):
            return torch.as_tensor(torch.vmap(one)(stacks)).to(self._dtype)
        reuse, outputs = Reuse([self.module.get_submodule(name) for name in self._fixed]), []
        for draw in zip(*stacks.values(), strict=True):
            with reuse():
                outputs.append(one(dict(zip(stacks, draw, strict=True))))
        return torch.stack(outputs).to(self._dtype)

    @abstractmethod
    def _one(self, reference: Reference, x: Inputs, draw: dict[str, Tensor]) -> Tensor: ...


class AtWeights(_Stacked):
    """The `network` at `weights` ``(S, D)``. Layers that they do not reach run once."""

    def __init__(self, network: Network, weights: Tensor) -> None:
        named = network.layout.unflatten(weights).items()
        stacks = {name: t.to(network.tensors[name].dtype).contiguous() for name, t in named}
        reference, draws = network.reference, torch.arange(len(weights), device=weights.device)
        if not reference.shares_statistics:
            stacks |= {name: s[draws % len(s)] for name, s in reference.statistics.items()}
        super().__init__(network, None, stacks)
        if network.shortcuts and reference.shares_statistics:
            fixed = network.shortcuts.fixed_layers
            self._fixed = [name for name, m in reference.module.named_modules() if m in fixed]
        if head := network.head:
            self._batches_any_rows = _is_linear(head.reference.module)

    def _one(self, reference: Reference, x: Inputs, draw: dict[str, Tensor]) -> Tensor:
        return Batched(reference, Layout({})).one(draw, x)


class AtMasks(_Stacked):
    """The `network` at `weights` ``(D,)``, under `stacks` from `dropout.masks`."""

    def _one(self, reference: Reference, x: Inputs, draw: dict[str, Tensor]) -> Tensor:
        return dropout.masked(reference, x, draw).reshape(data.count(x), -1)


def _is_linear(module: nn.Module) -> bool:
    """Whether only linear layers hold tensors."""
    holders = (m for m in module.modules() if [*m.parameters(False), *m.buffers(False)])
    return all(type(layer) is nn.Linear for layer in holders)
