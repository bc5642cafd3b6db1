"""Ways to run a module at a stack of weights: the protocol, the loop, and the dense kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from dubiety import data
from dubiety.data import Inputs
from dubiety.network.compiled.dense import Dense
from dubiety.network.frozen_layers import Reuse
from dubiety.network.layout import Layout
from dubiety.network.reference import Reference, along
from dubiety.runtime.devices import without_autocast

Pullback = Callable[[Tensor], Tensor]


class Path(Protocol):
    """Outputs ``(S, N, O)`` for weights ``(S, D)``."""

    def forward(self, weights: Tensor, x: Inputs) -> Tensor: ...

    def vjp(self, weights: Tensor, x: Inputs) -> tuple[Tensor, Pullback]:
        """Outputs, and a function, good for one call, from their gradient to the weights'."""


class Looped:
    """One draw at a time, by ordinary autograd. Every other path is checked against this one.

    The `reused` layers run only for the first draw, so an instance that has any serves one `x`.
    Unless it is to `keep` every draw's activations, a pull-back computes them again.
    """

    def __init__(
        self,
        reference: Reference,
        layout: Layout,
        reused: Sequence[nn.Module] = (),
        keep: bool = True,
    ) -> None:
        self._reference, self._layout = reference, layout
        self._reuse, self._keep = Reuse(reused), keep

    def forward(self, weights: Tensor, x: Inputs) -> Tensor:
        with torch.no_grad():
            return torch.stack([self._output(weights, s, x) for s in range(len(weights))])

    def vjp(self, weights: Tensor, x: Inputs) -> tuple[Tensor, Pullback]:
        with torch.set_grad_enabled(self._keep):
            outputs = [self._output(weights, s, x) for s in range(len(weights))]

        def pull(gradient: Tensor) -> Tensor:
            result = torch.zeros_like(weights)
            for s in range(len(weights)):
                with torch.enable_grad():
                    output = outputs[s] if self._keep else self._output(weights, s, x)
                self._backward(weights, s, along(output, gradient[s]), result[s])
            return result

        return torch.stack([output.detach() for output in outputs]), pull

    def pull_to_inputs(self, weights: Tensor, x: Inputs, gradient: Tensor) -> None:
        """Add the pull-back of `gradient` to the `grad` of each leaf of `x`."""
        for s in range(len(weights)):
            with torch.enable_grad():
                total = along(self._output(weights, s, x), gradient[s])
            self._backward(weights, s, total, torch.empty_like(weights[s]))

    def _output(self, weights: Tensor, draw: int, x: Inputs) -> Tensor:
        with self._reference.holding(self._layout, weights[draw], draw), self._reuse():
            return self._reference.call(x).reshape(data.count(x), -1).to(weights.dtype)

    @without_autocast()
    def _backward(self, weights: Tensor, draw: int, total: Tensor, out: Tensor) -> None:
        # Checkpointed layers run again here, so they must find the same weights; the re-entrant
        # kind also needs `backward` rather than `grad`.
        reference = self._reference
        with reference.holding(self._layout, weights[draw], draw), reference.dropout_mode():
            total.backward()
            for slot in self._layout:
                parameter = reference.parameters[slot.name]
                if parameter.grad is not None:
                    out[slot.span] = parameter.grad.to_dense().reshape(-1)
                    parameter.grad = None


@dataclass(frozen=True)
class Compiled:
    """The dense `kernel`, whose weight vector is the `fixed` weights and then the random ones."""

    kernel: Dense
    fixed: Tensor | None

    def forward(self, weights: Tensor, x: Inputs) -> Tensor:
        assert isinstance(x, Tensor)
        return self.kernel.forward(self._whole(weights), x.flatten(1))

    def vjp(self, weights: Tensor, x: Inputs) -> tuple[Tensor, Pullback]:
        assert isinstance(x, Tensor)
        outputs, pull = self.kernel.vjp(self._whole(weights), x.flatten(1))
        if self.fixed is None:
            return outputs, pull
        skipped = len(self.fixed)
        return outputs, lambda gradient: pull(gradient)[:, skipped:]

    def _whole(self, weights: Tensor) -> Tensor:
        if self.fixed is None:
            return weights
        return torch.cat([self.fixed.expand(len(weights), -1), weights], 1)
