"""Likelihoods of classes."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from dubiety.errors import InputError
from dubiety.model.distributions.observation import PADDING, Choices
from dubiety.model.likelihoods import compiled
from dubiety.model.likelihoods.base import Gradients, Likelihood, require_whole, weighted


@dataclass(frozen=True)
class Categorical(Likelihood):
    """``p(y = c) = softmax(f)[c]``. Targets are class numbers from 0, or one-hot rows.

    A row may have a label at each position of a sequence or an image, and there -100 is padding.
    The classes then lie along `axis` of the output, 1 or -1, which is found if it is not given.

    Args:
        axis: 1 or -1.
        classes: Their number, where a row has several labels. The fit finds it.
    """

    name = "categorical"
    has_classes = True
    applies = ("softmax", "sigmoid")
    axis: int | None = None
    classes: int | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.axis not in (None, 1, -1):
            raise InputError(f"axis must be 1 or -1, not {self.axis!r}.")

    def outputs(self, y: Tensor) -> int:
        return int(y.max()) + 1

    def by_position(self, f: Tensor) -> Tensor:
        """A view ``(..., positions, classes)`` of outputs ``(..., O)``."""
        if self.classes and self.axis == 1:
            return f.unflatten(-1, (self.classes, -1)).mT
        return f.unflatten(-1, (-1, self.classes or f.shape[-1]))

    def as_outputs(self, values: Tensor) -> Tensor:
        """The inverse of `by_position`."""
        return (values.mT if self.axis == 1 else values).flatten(-2)

    def given(self, f: Tensor, h: Tensor) -> Choices:
        if self.classes:
            return Choices(self.by_position(f).log_softmax(-1))
        return Choices(f.mT.log_softmax(1).mT[:, :, None])  # the kernel has rows along memory

    def _closed_form(self, f: Tensor, y: Tensor, h: Tensor, weight: Tensor | None) -> Gradients:
        if self.classes:
            chosen = y[..., None] == torch.arange(self.classes, device=f.device)
            slopes = self.by_position(f).softmax(-1).neg_().add_(chosen)
            return weighted(self.as_outputs(slopes.mul_(y[..., None] != PADDING)), weight), h
        chosen = y.mT == torch.arange(f.shape[2], device=f.device)[:, None]
        return weighted(f.mT.softmax(1).neg_().add_(chosen).mT, weight), h

    def kernel(self, columns: int) -> compiled.Kernel | None:
        return None if self.classes else compiled.Kernel(compiled.categorical)

    def normal_prior(self) -> Tensor:
        return torch.zeros(3, 0, device="cpu")

    def for_network(self, y: Tensor, output_shape: tuple[int, ...], final: str | None) -> Self:
        shapes = {-1: output_shape[:-1], 1: output_shape[1:]} if len(output_shape) > 1 else {}
        axes = [a for a, shape in shapes.items() if shape == y.shape[1:] and self.axis in (None, a)]
        axes = [axis for axis in axes if math.prod(shapes[axis]) < math.prod(output_shape)]
        if len(axes) == 2 and final == "linear":
            axes = [-1]
        elif len(axes) == 2 and (final or "").startswith("conv"):
            axes = [1]
        elif len(axes) == 2:
            raise InputError(
                f"The network's output for a row has shape {output_shape}, so its classes could "
                "lie along either end. Use Categorical(axis=1) or Categorical(axis=-1)."
            )
        if not axes:
            return replace(self, classes=None)
        return replace(self, axis=axes[0], classes=output_shape[0 if axes[0] == 1 else -1])

    def target_shape(self, output_shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.classes != output_shape[0 if self.axis == 1 else -1]:
            raise InputError(f"X gives outputs of shape {output_shape}, unlike those of the fit.")
        return output_shape[1:] if self.axis == 1 else output_shape[:-1]

    def targets(self, y: Tensor, output_shape: tuple[int, ...]) -> Tensor:
        classes = self.classes or math.prod(output_shape)
        what = f"class numbers from 0 to {classes - 1}, one for each output"
        if self.classes:
            if y.shape[1:] != self.target_shape(output_shape):
                raise self._mismatch(y, output_shape, "a class number for each position")
            require_whole(y, f"{what}, or {PADDING} for padding", classes, padded=True)
            return y.long()
        if classes == 1:
            raise self._mismatch(y, output_shape, "a logit for each class; 'bernoulli' takes one")
        if y.shape[1:] == (classes,) and ((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all():
            y = y.long().argmax(1)
        if y.numel() != len(y) or classes != max(output_shape):
            raise self._mismatch(y, output_shape, "one class number for each row of logits")
        require_whole(y, what, classes)
        return y.reshape(-1).long()


@dataclass(frozen=True)
class Bernoulli(Likelihood):
    """``p(y = 1) = sigmoid(f)``, for one label or several independent ones. -100 is padding."""

    name = "bernoulli"
    has_classes = True
    applies = ("sigmoid", "softmax", "log_softmax", "log_sigmoid")

    def given(self, f: Tensor, h: Tensor) -> Choices:
        return Choices.binary(f)

    def _closed_form(self, f: Tensor, y: Tensor, h: Tensor, weight: Tensor | None) -> Gradients:
        return weighted(f.sigmoid().neg_().add_(y).mul_(y != PADDING), weight), h

    def targets(self, y: Tensor, output_shape: tuple[int, ...]) -> Tensor:
        require_whole(y, "0 or 1", 2, padded=True)
        return super().targets(y, output_shape)
