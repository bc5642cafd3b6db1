"""The batched path: the module runs once for a whole stack of weights, under `torch.vmap`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from dubiety import data
from dubiety.data import Inputs
from dubiety.errors import InputError
from dubiety.network.layout import Layout
from dubiety.network.paths import Looped, Pullback
from dubiety.network.reference import Reference, along, tensors_of
from dubiety.runtime.devices import without_autocast

# A GPU gives a small matrix's gradient, a sum over all rows, to just a few of its processors. So
# tiles of rows get their own copies of the weights, up to so many in all.
_TILE_ROWS, _TILED_WEIGHTS = 256, 1 << 22


class Batched:
    """A `Path`. Unless it is `strict`, it loops for rows whose branch cannot be batched."""

    def __init__(self, reference: Reference, layout: Layout, tiled: bool = False) -> None:
        self._tiled, self._layers = tiled, list(reference.module.modules())
        self._reference, self._layout, self.strict = reference, layout, True
        self._loop = Looped(reference, layout)
        names = {id(tensor): name for name, tensor in tensors_of(reference.module).items()}
        # A tied tensor has several places. `functional_call` can leave some of them changed.
        self._places = [
            (table, key, names[id(tensor)])
            for layer in reference.module.modules()
            for table in (layer._parameters, layer._buffers)
            for key, tensor in table.items()
            if tensor is not None
        ]

    def forward(self, weights: Tensor, x: Inputs, at_once: int | None = None) -> Tensor:
        try:
            with torch.no_grad():
                return torch.cat(list(self._parts(weights, x, at_once or len(weights))))
        except InputError:
            return self._loop.forward(weights, x)

    def pull_to_inputs(self, weights: Tensor, x: Inputs, gradient: Tensor, at_once: int) -> None:
        """As the loop's, for so many draws `at_once`."""
        try:
            with torch.enable_grad():
                parts = self._parts(weights, x, at_once)
                for outputs, direction in zip(parts, gradient.split(at_once), strict=True):
                    along(outputs, direction).backward()
        except InputError:
            self._loop.pull_to_inputs(weights, x, gradient)

    def vjp(self, weights: Tensor, x: Inputs) -> tuple[Tensor, Pullback]:
        leaves = {
            k: t.detach().requires_grad_() for k, t in self._layout.unflatten(weights).items()
        }
        try:
            with torch.enable_grad():
                outputs = self._outputs(leaves, x, 0)
        except InputError:
            if self.strict:
                raise
            return self._loop.vjp(weights, x)

        @without_autocast()
        def pull(gradient: Tensor) -> Tensor:
            total = along(outputs, gradient)
            found = torch.autograd.grad(total, [*leaves.values()], materialize_grads=True)
            rest = weights.new_zeros(len(weights), weights.shape[1] - self._layout.size)
            return torch.cat([*(part.reshape(len(weights), -1) for part in found), rest], 1)

        return outputs.detach(), pull

    def one(self, draw: dict[str, Tensor], x: Inputs) -> Tensor:
        """Outputs ``(N, O)``, with the tensors of one `draw` in place of the module's own."""
        with self._substituted(draw):
            return self._reference.call(x).reshape(data.count(x), -1)

    def _parts(self, weights: Tensor, x: Inputs, at_once: int) -> Iterator[Tensor]:
        for first in range(0, len(weights), at_once):
            yield self._outputs(self._layout.unflatten(weights[first : first + at_once]), x, first)

    def _outputs(self, weights: dict[str, Tensor], x: Inputs, first: int) -> Tensor:
        reference, like = self._reference, next(iter(weights.values()))
        tensors = {name: t.to(reference.parameters[name].dtype) for name, t in weights.items()}
        draws = torch.arange(first, first + len(like), device=like.device)
        tensors |= {name: s[draws % len(s)] for name, s in reference.statistics.items()}

        every = torch.vmap(self.one, (0, None))
        tiles = min(data.count(x) // _TILE_ROWS, _TILED_WEIGHTS // (len(like) * self._layout.size))
        with reference.lock:
            if not (
                self._tiled and tiles > 1 and isinstance(x, Tensor) and torch.is_grad_enabled()
            ):
                return every(tensors, x).to(like.dtype)
            padded = torch.cat([x, x[: -len(x) % tiles]]).unflatten(0, (tiles, -1))
            copies = {name: t.expand(tiles, *t.shape) for name, t in tensors.items()}
            outputs = torch.vmap(every, out_dims=1)(copies, padded)
        return outputs.flatten(1, 2)[:, : len(x)].to(like.dtype)

    @contextmanager
    def _substituted(self, tensors: dict[str, Tensor]) -> Iterator[None]:
        places = [(t, key, name, t[key]) for t, key, name in self._places if name in tensors]
        # A layer may keep what it derives from its weights, as recurrent ones do.
        attributes = [vars(layer).copy() for layer in self._layers]
        for table, key, name, _ in places:
            table[key] = tensors[name]  # type: ignore[assignment]
        try:
            yield
        finally:
            for table, key, _, original in places:
                table[key] = original  # type: ignore[assignment]
            for layer, before in zip(self._layers, attributes, strict=True):
                vars(layer).update(dict.fromkeys(vars(layer).keys() - before.keys()) | before)
