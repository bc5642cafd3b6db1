"""The tensors inside dataclasses, as the buffers of a module."""

import copy
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

T = TypeVar("T")


class Held(nn.Module, Generic[T]):
    """Holds copies of the tensors in `tree`, so that `to`, `state_dict` and export see them."""

    def __init__(self, tree: T) -> None:
        super().__init__()

        def register(tensor: Tensor) -> _Name:
            name = _Name(f"tensor_{len(self._buffers)}")
            self.register_buffer(str(name), tensor.detach().clone())
            return name

        self._outline = _mapped(tree, Tensor, register)

    @property
    def value(self) -> T:
        """The tree, with the buffers as they now are."""
        tree: T = _mapped(self._outline, _Name, lambda name: getattr(self, str(name)))
        return tree


class _Name(str):
    """Stands in for a buffer."""


def _mapped(tree: Any, leaf: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(tree, leaf):
        return change(tree)
    if type(tree) in (list, tuple):
        return type(tree)(_mapped(item, leaf, change) for item in tree)
    if isinstance(tree, tuple) and hasattr(tree, "_make"):
        return tree._make(_mapped(item, leaf, change) for item in tree)
    if type(tree) is dict:
        return {key: _mapped(item, leaf, change) for key, item in tree.items()}
    if is_dataclass(tree) and not isinstance(tree, type):
        changed = copy.copy(tree)
        vars(changed).update(_mapped(vars(tree), leaf, change))
        return changed
    return tree
