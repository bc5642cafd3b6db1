"""The user's module as a function of a stack of weight vectors."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from dubiety import budget, data, randomness
from dubiety.data import Inputs
from dubiety.errors import InputError, InputTypeError
from dubiety.network.dense import Dense, supports
from dubiety.network.layout import Layout
from dubiety.network.reference import Reference, private_copy
from dubiety.network.trace import DenseLayer, trace

Pullback = Callable[[Tensor], Tensor]

# Beyond this many weights, BLAS overtakes the kernel.
_KERNEL_WEIGHTS = 150_000
# Activations that the reference path may hold at once.
_GRAPH_BYTES = 128 << 20
_EXAMPLE_ROWS = 5


class Network:
    """Outputs ``(S, N, O)`` for weights ``(S, D)``, and gradients with respect to the weights.

    The weight vector holds the tensors that `parameters` selects. Entries beyond ``D`` are
    ignored and get a zero gradient, so that a caller can append hyperparameters.
    """

    def __init__(
        self, module: nn.Module, x: Inputs, parameters: str | Sequence[str] = "all"
    ) -> None:
        if not isinstance(module, nn.Module):
            raise InputTypeError(f"model must be a torch.nn.Module, not {type(module).__name__}.")
        self.reference = Reference(private_copy(module))
        self.tensors = self.reference.parameters
        first = next((p for p in self.tensors.values() if p.is_floating_point()), None)
        if first is None:
            raise InputError("The network has no parameters.")
        # Inference on a half-precision module keeps its own numbers in single precision.
        self.dtype, self.device = torch.promote_types(first.dtype, torch.float32), first.device
        self.example, output = self._first_call(data.take(x, slice(_EXAMPLE_ROWS)), first.dtype)
        self.output_shape = tuple(output.shape[1:])
        self.structure = trace(
            self.reference.call_in_place, data.each(torch.clone, self.example), self.tensors
        )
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

    def matching(self, parameters: str | Sequence[str]) -> list[str]:
        """The names that ``"all"``, ``"last_layer"`` or shell-style patterns stand for."""
        free = [name for name, tensor in self.tensors.items() if tensor.requires_grad]
        if not free:
            raise InputError("Every parameter of the network is frozen (requires_grad=False).")
        if parameters == "all":
            return free
        if parameters == "last_layer":
            used = [name for name in self.structure.used if name in free] or free
            matrices = [name for name in used if self.tensors[name].ndim > 1] or used
            owner = matrices[-1].rpartition(".")[0]
            return [name for name in free if name.rpartition(".")[0] == owner]
        found = set()
        for pattern in [parameters] if isinstance(parameters, str) else parameters or [""]:
            names = {n for n in free if fnmatchcase(n, pattern) or fnmatchcase(n, pattern + ".*")}
            if not names:
                shown = ", ".join(free[:8]) + (", ..." if len(free) > 8 else "")
                raise InputError(f"No trainable parameter matches {pattern!r}. There are: {shown}.")
            found |= names
        return [name for name in free if name in found]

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

    def estimating_statistics(self, chains: int) -> AbstractContextManager[None]:
        """A block within which BatchNorm learns its statistics, separately for each chain."""
        return self.reference.estimating_statistics(chains)

    def freeze_statistics(self) -> None:
        """Stop `estimating_statistics` early: from now on BatchNorm uses what it has learned."""
        self.reference.module.eval()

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

    def check(self, x: Inputs) -> None:
        """Refuse inputs that are not of the kind that the network was fitted to."""
        keys = [sorted(v) if isinstance(v, dict) else len(data.parts(v)) for v in (x, self.example)]
        if type(x) is not type(self.example) or keys[0] != keys[1]:
            raise InputError(
                f"X is {data.describe(x)}, but the fit had {data.describe(self.example)}."
            )
        if data.describe(x) != data.describe(self.example):
            if self.structure.first is not None:
                raise InputError(
                    f"X is {data.describe(x)}, but the fit had {data.describe(self.example)}."
                )
            shape = tuple(self._try(self.cast(data.take(x, slice(2)))).shape[1:])
            if shape != self.output_shape:
                raise InputError(f"X gives outputs of shape {shape}, not {self.output_shape}.")

    def rows_at_once(self, stack: int) -> int:
        """How many rows to give `vjp`, so that memory stays bounded."""
        if self._dense:
            return self._dense.rows_at_once(stack)
        return max(2, _GRAPH_BYTES // (stack * self.structure.values_per_row * self.dtype.itemsize))

    def forward(self, weights: Tensor, x: Inputs) -> Tensor:
        """Outputs ``(S, N, O)``."""
        if self._dense and isinstance(x, Tensor):
            return self._dense.forward(self._with_fixed(weights), x.flatten(1))
        return self.reference.forward(self.layout, weights, x)

    def forward_all(self, weights: Tensor, x: Inputs, keep: Tensor | slice = slice(None)) -> Tensor:
        """As `forward`, for any number of rows, keeping the outputs of the draws in `keep`."""
        spans = budget.spans(data.count(x), self.rows_at_once(1))
        return torch.cat([self.forward(weights, data.take(x, rows))[keep] for rows in spans], 1)

    def vjp(self, weights: Tensor, x: Inputs) -> tuple[Tensor, Pullback]:
        """Outputs, and a function, good for one call, from their gradient to the weights'."""
        if not (self._dense and isinstance(x, Tensor)):
            return self.reference.vjp(self.layout, weights, x)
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
        fixed = {name: t for name, t in self.tensors.items() if name not in self.layout.slots}
        whole = Layout(fixed | {name: self.tensors[name] for name in self.layout.slots})
        native = all(t.is_cpu and t.dtype == self.dtype for t in self.tensors.values())
        if not (native and supports(self.structure.dense) and whole.size <= _KERNEL_WEIGHTS):
            return None
        if not isinstance(self.example, Tensor) or self.example.ndim < 2:
            return None
        self._fixed = Layout(fixed).flatten(fixed).to(self.dtype) if fixed else None
        self._dense = Dense(self.structure.dense, whole, self.dtype)
        generator = randomness.seeded(0)
        x = randomness.normal(self.example, generator)
        weights = self.initialise(2, generator) + 0.01 * randomness.normal(self.weights, generator)
        found, pull = self.vjp(weights, x)
        expected, pull_expected = self.reference.vjp(self.layout, weights, x)
        gradient = randomness.normal(expected, generator)
        pairs = [(found, expected), (pull(gradient), pull_expected(gradient))]
        return self._dense if all((a - b).norm() <= 1e-4 * b.norm() for a, b in pairs) else None

    def _first_call(self, x: Inputs, dtype: torch.dtype) -> tuple[Inputs, Tensor]:
        """The example in types that the module accepts, and its output."""
        x = data.each(lambda t: t.to(self.device, dtype if t.is_floating_point() else None), x)
        try:
            output = self._try(x)
        except InputError:
            if all(part.is_floating_point() for part in data.parts(x)):
                raise
            x = data.each(lambda part: part.to(dtype), x)  # measurements, then, not indices
            output = self._try(x)
        if not _agree(output, self._try(x, seed=1)):
            self.reference.suppress_dropout = True
            if not _agree(output := self._try(x), self._try(x, seed=1)):
                raise InputError(
                    "The network's output is random even in evaluation mode without dropout."
                )
        if len(output) > 2 and not _agree(output[-2:], self._try(data.take(x, slice(-2, None)))):
            raise InputError(
                "The network's output for a row depends on the other rows. A recurrent or "
                "attention layer may need batch_first=True."
            )
        return data.each(torch.clone, x), output

    def _try(self, x: Inputs, seed: int = 0) -> Tensor:
        with torch.no_grad(), randomness.borrowed(seed, self.device):
            output = self.reference.call(x)
        if data.count(x) > 1 and (output.ndim == 0 or len(output) != data.count(x)):
            raise InputError(
                f"The network turns {data.count(x)} rows into shape {tuple(output.shape)}; "
                "its output must have a row for each row of X."
            )
        return output if output.shape[:1] == (data.count(x),) else output[None]  # it was squeezed


def _agree(first: Tensor, second: Tensor) -> bool:
    """Whether two outputs are the same but for rounding."""
    margin = max(1e-3, 8 * torch.finfo(first.dtype).eps) * float(first.nan_to_num().abs().max())
    return first.shape == second.shape and first.allclose(second, 0, margin, equal_nan=True)
