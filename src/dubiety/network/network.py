"""The user's module as a function of a stack of weight vectors."""

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dubiety import data
from dubiety.data import Inputs
from dubiety.errors import InputError
from dubiety.network import frozen_layers, heads, input_gradients, probing
from dubiety.network.batched import Batched
from dubiety.network.cost import Cost
from dubiety.network.layout import Layout, matching
from dubiety.network.paths import Looped, Path, Pullback
from dubiety.network.reference import places, untie
from dubiety.network.shared_memory import SharedMemory
from dubiety.network.shortcuts import Shortcuts
from dubiety.network.trace import DenseLayer, Structure, trace
from dubiety.network.weights import has_quantised_layers, require_trainable
from dubiety.runtime import budget, forking, randomness

_EXAMPLE_ROWS = 5


class Network:
    """Outputs ``(S, N, O)`` for weights ``(S, D)``, and gradients with respect to the weights.

    Entries beyond ``D`` are ignored and get a zero gradient, so that a caller can append
    hyperparameters. Outputs can be differentiated with respect to inputs that require gradients.

    Args:
        module: The user's, which is left untouched.
        x: Rows that it takes.
        parameters: The tensors in the weight vector: ``"all"``, ``"last_layer"`` or patterns.
        owned: Names of parameters that nobody else will write to, so that they need no copy.
    """

    def __init__(
        self,
        module: nn.Module,
        x: Inputs,
        parameters: str | Sequence[str] = "all",
        owned: Collection[str] = (),
    ) -> None:
        forking.release_threads_at_fork()
        self.reference, self.example, output = probing.first_call(
            module, data.take(x, slice(_EXAMPLE_ROWS))
        )
        self.tensors = self.reference.parameters
        shared = (tensor for name, tensor in self.tensors.items() if name not in owned)
        self.reference.shared_memory = SharedMemory(shared)
        # Inference on a half-precision module keeps its own numbers in single precision.
        self.dtype = torch.promote_types(probing.dtype_of(self.reference.module), torch.float32)
        self.device = output.device
        self.output_shape = tuple(output.shape[1:])
        self.rounding = probing.rounding(self.reference.module, self.device)
        self.structure = self._traced(self.example)
        self.shortcuts: Shortcuts | None = None
        self.select(parameters)

    def select(self, parameters: str | Sequence[str]) -> None:
        """Choose the random tensors. The others keep the values that they have.

        A last layer that is tied to another, such as the input embedding, is untied from it.
        """
        names, module = self.matching(parameters), self.reference.module
        if parameters != "all" and self._has_ties:
            alone = parameters == "last_layer" or set(names) == set(self.matching("last_layer"))
            untie(module, names if alone else set(names) - set(self.tensors))
            self.tensors.clear()
            self.tensors.update(module.named_parameters())
            self.structure = self._traced(self.example)
        chosen = {name: tensor for name, tensor in self.tensors.items() if name in names}
        for name, tensor in self.tensors.items():
            tensor.requires_grad_(name in chosen)
        self.reference.shared_memory.separate(chosen.values())
        outermost = (self.structure.first, self.structure.last)
        self.layout = Layout(chosen, *(layer.weight if layer else None for layer in outermost))
        self._other_shapes: dict[str, tuple[tuple[int, ...], Structure]] = {}
        self.shortcuts = Shortcuts(self.plain())
        self.cost = self._cost()
        if has_quantised_layers(module) and not self.head:
            raise InputError(
                "The network has quantised layers, which pass no gradient. Use the network as it "
                "was before quantising, or parameters='last_layer' if that layer is not quantised."
            )

    def matching(self, parameters: str | Sequence[str]) -> list[str]:
        """The names that ``"all"``, ``"last_layer"`` or shell-style patterns stand for."""
        require_trainable(self.reference.module)
        free = [name for name, tensor in self.tensors.items() if tensor.requires_grad]
        if parameters == "all":
            return free
        if parameters != "last_layer" and not self._has_ties:
            return matching(free, parameters)
        last = heads.last_layer(self.reference, self.example)
        if parameters == "last_layer":
            return last
        # A tensor that is matched under both its names stays tied.
        names = matching(list(dict.fromkeys([*free, *last])), parameters)
        return list({id(self.reference.module.get_parameter(n)): n for n in names[::-1]}.values())

    def plain(self) -> "Network":
        """A view that calls the whole module, once for each draw."""
        return self._view(None, self.output_shape, self.structure)

    @property
    def size(self) -> int:
        """``D``, the number of random weights."""
        return self.layout.size

    @property
    def weights(self) -> Tensor:
        """The weights ``(D,)`` that the module holds."""
        return self.layout.flatten(self.tensors).to(self.dtype)

    @property
    def is_compiled(self) -> bool:
        """Whether it runs on the dense kernel."""
        return self.cost.compiled is not None

    @property
    def path(self) -> str:
        """How it is run, for a summary."""
        return "dense kernel" if self.is_compiled else "autograd"

    @property
    def replayable(self) -> bool:
        """Whether a pass is known to be only tensor operations, which a CUDA graph can hold."""
        return bool(self.cost.is_dense_on_gpu and self.shortcuts and self.shortcuts.batched)

    @property
    def work_per_row(self) -> int:
        return self.cost.work_per_row

    @property
    def values_per_row(self) -> int:
        return self.cost.values_per_row

    @property
    def rows_forward(self) -> int:
        return self.cost.rows_forward

    def rows_at_once(self, stack: int) -> int:
        return self.cost.rows_at_once(stack)

    def routes(self) -> dict[DenseLayer, Tensor]:
        return heads.routes(self)

    @property
    def head(self) -> "Network | None":
        """The layer that holds every random weight and makes the output, if there is one.

        It is a network of its own with the same layout, whose inputs are `features`.
        """
        found = self.reference.shares_statistics and self.shortcuts and self.shortcuts.head
        return found[1] if found else None

    def features(self, x: Inputs) -> Tensor:
        """What the fixed layers hand to `head`."""
        assert self.shortcuts is not None
        assert self.shortcuts.head is not None
        name, head = self.shortcuts.head
        return frozen_layers.features(self.reference, name, x).to(data.parts(head.example)[0].dtype)

    def assign(self, weights: Tensor) -> None:
        """Make `weights` ``(D,)`` the ones that the private module holds."""
        for name, tensor in self.layout.unflatten(weights).items():
            self.tensors[name].data = tensor.to(self.tensors[name].dtype, copy=True)
            self.reference.trained.add(self.tensors[name])

    def initialise(self, stack: int, generator: torch.Generator) -> Tensor:
        """Independent starting points ``(S, D)``, each tensor spread as its author made it."""
        weights = randomness.normal(self.weights, generator, stack)
        for slot in self.layout:
            tensor = self.tensors[slot.name].detach()
            weights[:, slot.span].mul_(tensor.std(correction=0)).add_(tensor.mean())
        return weights

    def cast(self, x: Inputs) -> Inputs:
        """`x` on the network's device, in the types that it was first called with."""
        return data.cast(x, self.example)

    def adapted_to(self, x: Inputs) -> "Network":
        """This network for inputs like `x`, such as longer sequences. Other kinds are refused."""
        self.reference.shared_memory.require_unchanged()
        example = self.example
        if (
            isinstance(x, Tensor)
            and isinstance(example, Tensor)
            and x.shape[1:] == example.shape[1:]
        ):
            return self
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
        return self._view(self.shortcuts, *self._other_shapes[given])

    def forward(self, weights: Tensor, x: Inputs) -> Tensor:
        """Outputs ``(S, N, O)``."""
        return self.at(x, weights.shape[0] > 1)(weights)

    def at(self, x: Inputs, several: bool = True) -> Callable[[Tensor], Tensor]:
        """`forward` for one `x`. If there will be `several` draws, fixed layers run only once."""
        if several and (head := self.head):
            return head.at(self.features(x))
        path = self.cost.compiled or self._loop(several)

        def forward(weights: Tensor) -> Tensor:
            if not self.is_compiled and (batched := self._batched(weights, x)):
                return batched.forward(weights, x, self.cost.draws_at_once(data.count(x)))
            return path.forward(weights, x)

        if not input_gradients.wanted(x):
            return forward
        return lambda weights: input_gradients.attached(
            partial(forward, weights), partial(self._pull_to_inputs, weights), x
        )

    def forward_all(self, weights: Tensor, x: Inputs, keep: Tensor | slice = slice(None)) -> Tensor:
        """As `forward`, for any number of rows, keeping the outputs of the draws in `keep`."""
        spans = budget.spans(data.count(x), self.rows_forward)
        return torch.cat([self.forward(weights, data.take(x, rows))[keep] for rows in spans], 1)

    def vjp(self, weights: Tensor, x: Inputs) -> tuple[Tensor, Pullback]:
        """Outputs, and a function, good for one call, from their gradient to the weights'."""
        path: Path | None = self.cost.compiled
        if path is None:
            keep = self.cost.can_keep(len(weights), data.count(x))
            batched = self._batched(weights, x) if keep else None
            path = batched or self._loop(len(weights) > 1, keep)
        return path.vjp(weights, x)

    def _pull_to_inputs(self, weights: Tensor, x: Inputs, gradient: Tensor) -> None:
        if batched := self._batched(weights, x):
            at_once = self.cost.draws_at_once(data.count(x), backward=True)
            batched.pull_to_inputs(weights, x, gradient, at_once)
        else:
            self._loop(several=False).pull_to_inputs(weights, x, gradient)

    def _batched(self, weights: Tensor, x: Inputs) -> Batched | None:
        if self.shortcuts is None or self.reference.is_estimating:
            return None
        pays = self.cost.batching_pays(len(weights), data.count(x))
        return self.shortcuts.batched if pays else None

    def _loop(self, several: bool, keep: bool = True) -> Looped:
        shortcuts = self.shortcuts if several and self.reference.shares_statistics else None
        reused = shortcuts.fixed_layers if shortcuts else []
        return Looped(self.reference, self.layout, reused, keep)

    def _view(
        self, shortcuts: Shortcuts | None, output_shape: tuple[int, ...], structure: Structure
    ) -> "Network":
        view = copy.copy(self)
        view.shortcuts, view.output_shape, view.structure = shortcuts, output_shape, structure
        view.cost = view._cost()
        return view

    def _cost(self) -> Cost:
        weights = sum(tensor.numel() for tensor in self.tensors.values())
        compiled = self.shortcuts.compiled if self.shortcuts else None
        return Cost(self.structure, self.layout, weights, self.dtype, self.device, compiled)

    @property
    def _has_ties(self) -> bool:
        return len(places(self.reference.module)) > len(self.tensors)

    def _traced(self, x: Inputs) -> Structure:
        with self.reference.lock:
            return trace(self.reference.call_in_place, data.each(torch.clone, x), self.tensors)
