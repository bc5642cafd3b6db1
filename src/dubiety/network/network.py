"""The user's module as a function of a stack of weight vectors."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from dubiety import data
from dubiety.data import Inputs
from dubiety.errors import InputError
from dubiety.network import frozen_layers, probing
from dubiety.network.batched import Batched
from dubiety.network.compiled.dense import Dense, supports
from dubiety.network.layout import Layout, matching
from dubiety.network.probing import Pullback
from dubiety.network.trace import DenseLayer, Structure, trace
from dubiety.runtime import budget, randomness

# Beyond this many weights, BLAS overtakes the kernel.
_KERNEL_WEIGHTS = 150_000
# Activations that are held at once: usually, and at most. BatchNorm needs rows enough to estimate
# its statistics, so the usual size gives way to them.
_GRAPH_BYTES, _MOST_GRAPH_BYTES, _FEWEST_ROWS = 128 << 20, 1 << 30, 32
# On a CPU, the batched path wins where a draw has and computes fewer numbers than this.
_BATCHED_VALUES = 250_000
_EXAMPLE_ROWS = 5
_SHORTCUTS = ("_split", "_fixed_layers", "_batched")


class Network:
    """Outputs ``(S, N, O)`` for weights ``(S, D)``, and gradients with respect to the weights.

    The weight vector holds the tensors that `parameters` selects. Entries beyond ``D`` are
    ignored and get a zero gradient, so that a caller can append hyperparameters.
    """

    def __init__(
        self, module: nn.Module, x: Inputs, parameters: str | Sequence[str] = "all"
    ) -> None:
        self.reference, self.example, output = probing.first_call(
            module, data.take(x, slice(_EXAMPLE_ROWS))
        )
        self.tensors = self.reference.parameters
        # Inference on a half-precision module keeps its own numbers in single precision.
        self.dtype = torch.promote_types(probing.dtype_of(self.reference.module), torch.float32)
        self.device = output.device
        self.output_shape = tuple(output.shape[1:])
        self.rounding = probing.rounding(self.reference.module, self.device)
        self.structure = self._traced(self.example)
        self.select(parameters)

    def select(self, parameters: str | Sequence[str]) -> None:
        """Choose the random tensors. The others keep the values that they have."""
        names = self.matching(parameters)
        small = sum(tensor.nbytes for tensor in self.tensors.values()) <= budget.CACHE_BYTES
        for name, tensor in self.tensors.items():
            tensor.requires_grad_(name in names)
            if small or name in names:
                tensor.data = tensor.data.clone()  # the user may go on training the original
        outermost = (self.structure.first, self.structure.last)
        chosen = {name: self.tensors[name] for name in names}
        self.layout = Layout(chosen, *(layer.weight if layer else None for layer in outermost))
        self._dense = self._checked_kernel()
        self._other_shapes: dict[str, tuple[tuple[int, ...], Structure]] = {}
        for shortcut in _SHORTCUTS:
            vars(self).pop(shortcut, None)

    def plain(self) -> "Network":
        """A view that calls the whole module, once for each draw."""
        view = copy.copy(self)
        vars(view).update(dict.fromkeys(["_dense", *_SHORTCUTS]))
        return view

    def matching(self, parameters: str | Sequence[str]) -> list[str]:
        """The names that ``"all"``, ``"last_layer"`` or shell-style patterns stand for."""
        return matching(self.tensors, self.structure.used, parameters)

    @property
    def size(self) -> int:
        """``D``, the number of random weights."""
        return self.layout.size

    @property
    def weights(self) -> Tensor:
        """The weights ``(D,)`` that the module holds."""
        return self.layout.flatten(self.tensors).to(self.dtype)

    @property
    def path(self) -> str:
        return "dense kernel" if self._dense else "autograd"

    @property
    def work_per_row(self) -> int:
        """Roughly the time that a row takes, in multiply-adds on the dense kernel."""
        weights = sum(tensor.numel() for tensor in self.tensors.values())
        return weights if self._dense else 4 * weights + 100 * self.structure.values_per_row

    @property
    def values_per_row(self) -> int:
        """Roughly the numbers that a row's gradient holds. None before the random weights stay."""
        structure = self.structure
        start = min(structure.before.get(name, 0) for name in self.layout.slots)
        return max(
            structure.values_per_row - start, min(structure.values_per_row, 3 * structure.widest)
        )

    @property
    def replayable(self) -> bool:
        """Whether a pass is known to be only tensor operations, which a CUDA graph can hold."""
        return self._is_dense_on_gpu and bool(self._batched)

    @property
    def _is_dense_on_gpu(self) -> bool:
        return self.device.type == "cuda" and bool(self.structure.dense)

    @property
    def head(self) -> "Network | None":
        """The layer that holds every random weight and makes the output, if there is one.

        It is a network of its own with the same layout, whose inputs are `features`.
        """
        return self._split[1] if self.reference.shares_statistics and self._split else None

    def features(self, x: Inputs) -> Tensor:
        """What the fixed layers hand to `head`."""
        assert self._split is not None
        name, head = self._split
        return frozen_layers.features(self.reference, name, x).to(data.parts(head.example)[0].dtype)

    def assign(self, weights: Tensor) -> None:
        """Make `weights` ``(D,)`` the ones that the private module holds."""
        for name, tensor in self.layout.unflatten(weights).items():
            self.tensors[name].data = tensor.to(self.tensors[name].dtype, copy=True)

    def initialise(self, stack: int, generator: torch.Generator) -> Tensor:
        """Independent starting points ``(S, D)``, each tensor spread as its author made it."""
        weights = randomness.normal(self.weights, generator, stack)
        for slot in self.layout:
            tensor = self.tensors[slot.name].detach()
            weights[:, slot.span].mul_(tensor.std(correction=0)).add_(tensor.mean())
        return weights

    def routes(self) -> dict[DenseLayer, Tensor]:
        """The linear layers that make the output, each with the output column of each unit.

        A unit that is dropped has -1. The result is empty unless each column is one unit's value.
        """
        heads = self.structure.heads
        if last := self.structure.last:
            return {last: torch.arange(last.units, device=self.device)}
        if not heads or any(head.bias not in self.layout.slots for head in heads):
            return {}
        # Add a different whole number to each unit's bias, and see where it comes out.
        weights, sizes = self.weights.repeat(2, 1), [head.units for head in heads]
        labels = torch.arange(1, sum(sizes) + 1, device=self.device)
        for head, marks in zip(heads, labels.split(sizes), strict=True):
            weights[1, self.layout.slots[str(head.bias)].span] += marks
        plain, marked = self.reference.forward(self.layout, weights, self.example)
        found = ((marked - plain)[..., None] - labels).abs().amax(0) < 1e-2  # (columns, units)
        if (found.sum(1) != 1).any() or (found.sum(0) > 1).any():
            return {}
        columns = found.long().argmax(0).where(found.any(0), -1)
        return dict(zip(heads, columns.split(sizes), strict=True))

    def cast(self, x: Inputs) -> Inputs:
        """`x` on the network's device, in the types that it was first called with."""

        def convert(part: Tensor, example: Tensor) -> Tensor:
            if part.is_floating_point() and not example.is_floating_point():
                return part.to(self.device)  # rounding would be silent; the module decides
            return part.to(self.device, example.dtype)

        return data.each(convert, x, self.example)

    def adapted_to(self, x: Inputs) -> "Network":
        """This network for inputs like `x`, such as longer sequences. Other kinds are refused."""
        given, known = data.describe(x), data.describe(self.example)
        if given == known:
            return self
        keys = [sorted(v) if isinstance(v, dict) else len(data.parts(v)) for v in (x, self.example)]
        if type(x) is not type(self.example) or keys[0] != keys[1] or self.structure.first:
            raise InputError(f"X is {given}, but the fit had {known}.")
        if given not in self._other_shapes:
            example = self.cast(data.take(x, slice(2)))
            shape = tuple(probing.output_of(self.reference, example).shape[1:])
            found = self._traced(example)
            sizes: Any = {k: getattr(found, k) for k in ("values_per_row", "widest", "before")}
            self._other_shapes[given] = shape, replace(self.structure, **sizes)
        _ = self.head  # found once, and not for each view
        view = copy.copy(self)
        view.output_shape, view.structure = self._other_shapes[given]
        return view

    def rows_at_once(self, stack: int) -> int:
        """How many rows to give `vjp`, so that memory stays bounded."""
        if self._dense:
            return self._dense.rows_at_once(stack)
        size = self.values_per_row * self.dtype.itemsize
        usual, most = (budget.for_device(n, self.device) for n in (_GRAPH_BYTES, _MOST_GRAPH_BYTES))
        return max(2, usual // (stack * size), min(_FEWEST_ROWS, most // size))

    @property
    def rows_forward(self) -> int:
        """How many rows to give `forward`."""
        if self._dense:
            return self._dense.rows_at_once(1)
        size = 4 * self.structure.widest * self.dtype.itemsize
        return max(2, budget.for_device(_GRAPH_BYTES, self.device) // size)

    def forward(self, weights: Tensor, x: Inputs) -> Tensor:
        """Outputs ``(S, N, O)``."""
        return self.at(x, len(weights) > 1)(weights)

    def at(self, x: Inputs, several: bool = True) -> Callable[[Tensor], Tensor]:
        """`forward` for one `x`. If there will be `several` draws, fixed layers run only once."""
        if several and (head := self.head):
            return head.at(self.features(x))
        if self._dense and isinstance(x, Tensor):
            dense, rows = self._dense, x.flatten(1)
            return lambda weights: dense.forward(self._with_fixed(weights), rows)
        each = frozen_layers.Reuse(self._reusable(several))

        def forward(weights: Tensor) -> Tensor:
            if self._batches(weights, x) and self._batched:
                room = budget.for_device(_GRAPH_BYTES, self.device) // self.dtype.itemsize
                parts = weights.split(max(1, room // (4 * self.structure.widest * data.count(x))))
                return self._batched.forward(parts, x)
            return self.reference.forward(self.layout, weights, x, each)

        return forward

    def forward_all(self, weights: Tensor, x: Inputs, keep: Tensor | slice = slice(None)) -> Tensor:
        """As `forward`, for any number of rows, keeping the outputs of the draws in `keep`."""
        spans = budget.spans(data.count(x), self.rows_forward)
        return torch.cat([self.forward(weights, data.take(x, rows))[keep] for rows in spans], 1)

    def vjp(self, weights: Tensor, x: Inputs) -> tuple[Tensor, Pullback]:
        """Outputs, and a function, good for one call, from their gradient to the weights'."""
        if not (self._dense and isinstance(x, Tensor)):
            size = len(weights) * data.count(x) * self.values_per_row * self.dtype.itemsize
            keep = len(weights) == 1 or size <= budget.for_device(_MOST_GRAPH_BYTES, self.device)
            if keep and self._batches(weights, x) and self._batched:
                return self._batched.vjp(weights, x)
            each = frozen_layers.Reuse(self._reusable(len(weights) > 1))
            return self.reference.vjp(self.layout, weights, x, each, keep)
        outputs, pull = self._dense.vjp(self._with_fixed(weights), x.flatten(1))
        if self._fixed is None:
            return outputs, pull
        skipped = len(self._fixed)
        return outputs, lambda gradient: pull(gradient)[:, skipped:]

    def _with_fixed(self, weights: Tensor) -> Tensor:
        if self._fixed is None:
            return weights
        return torch.cat([self._fixed.expand(len(weights), -1), weights], 1)

    def _checked_kernel(self) -> Dense | None:
        """The kernel, if it applies and agrees with the reference at weights of our choosing."""
        held = {name: t for name, t in self.tensors.items() if name not in self.layout.slots}
        whole = Layout(held | {name: self.tensors[name] for name in self.layout.slots})
        native = all(t.is_cpu and t.dtype == self.dtype for t in self.tensors.values())
        if not (native and supports(self.structure.dense) and whole.size <= _KERNEL_WEIGHTS):
            return None
        if not isinstance(self.example, Tensor) or self.example.ndim < 2:
            return None
        self._fixed = Layout(held).flatten(held).to(self.dtype) if held else None
        self._dense = Dense(self.structure.dense, whole, self.dtype)
        x = randomness.normal(self.example, randomness.seeded(0))
        return self._dense if self._is_right(self.vjp, x) else None

    def _is_right(self, vjp: probing.Path, x: Inputs | None = None) -> bool:
        """Whether a shortcut agrees with the reference, at weights of our choosing."""
        generator, own = randomness.seeded(0, self.device), self.weights
        weights = own + (0.01 + 0.3 * own.abs()) * randomness.normal(own, generator, 2)
        reference = partial(self.reference.vjp, self.layout)
        x = self.example if x is None else x
        return probing.matches(vjp, reference, weights, x, max(1e-4, self.rounding))

    def _batches(self, weights: Tensor, x: Inputs) -> bool:
        """Whether the batched path would be the faster. A rule, so that a seed fixes the result."""
        if self.reference.is_estimating:
            return False
        if self.device.type != "cpu":
            return len(weights) > 1 or self._is_dense_on_gpu
        values = self.size + data.count(x) * self.values_per_row
        return len(weights) >= 4 and values <= _BATCHED_VALUES

    def _reusable(self, several: bool) -> Sequence[nn.Module]:
        if not (several and self.reference.shares_statistics):
            return ()
        return self._fixed_layers or ()

    @cached_property
    def _batched(self) -> Batched | None:
        batched = Batched(self.reference, self.layout, self._is_dense_on_gpu)
        is_right, batched.strict = self._is_right(batched.vjp), False
        return batched if is_right else None

    @cached_property
    def _fixed_layers(self) -> list[nn.Module] | None:
        layers = frozen_layers.layers(self.reference, self.layout, self.example)
        reusing = partial(self.reference.vjp, self.layout, each=frozen_layers.Reuse(layers))
        return layers if layers and self._is_right(reusing) else None

    @cached_property
    def _split(self) -> "tuple[str, Network] | None":
        name = frozen_layers.holder(self.reference, self.layout)
        if name is None or any(k.startswith(f"{name}.") or k == name for k in self.reference.norms):
            return None
        try:
            if not frozen_layers.makes_output(self.reference, name, self.example):
                return None
            x = frozen_layers.features(self.reference, name, self.example)
            with torch.inference_mode(False):
                head = Network(frozen_layers.Shell(self.reference.module, name), x.clone())
        except InputError:
            return None
        if list(head.layout.slots) != list(self.layout.slots):
            return None
        head.layout, head.structure = self.layout, replace(head.structure, first=None)
        is_right = self._is_right(lambda weights, _: head.vjp(weights, head.cast(x)))
        return (name, head) if is_right else None

    def _traced(self, x: Inputs) -> Structure:
        with self.reference.lock:
            return trace(self.reference.call_in_place, data.each(torch.clone, x), self.tensors)
