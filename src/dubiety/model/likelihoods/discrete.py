"""Likelihoods of classes and counts."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from dubiety.errors import InputError
from dubiety.model.distributions.observation import PADDING, Choices, Counts
from dubiety.model.likelihoods.base import Likelihood, require_whole

# Rates are held below exp(40), so that an extrapolating network gives finite moments.
_LOG_RATE_LIMIT = 40.0


@dataclass(frozen=True)
class Categorical(Likelihood):
    """``p(y = c) = softmax(f)[c]``. Targets are class numbers from 0, or one-hot rows.

    A row may have a label at each position of a sequence or an image, and there -100 is padding.
    The classes then lie along `axis` of the output, 1 or -1, which is found if it is not given.
    """

    name = "categorical"
    applies = ("softmax", "sigmoid")
    axis: int | None = None
    _classes: int | None = field(default=None, repr=False)  # set if a row has several labels

    def __post_init__(self) -> None:
        if self.axis not in (None, 1, -1):
            raise InputError(f"axis must be 1 or -1, not {self.axis!r}.")

    def by_position(self, f: Tensor) -> Tensor:
        """A view ``(..., positions, classes)`` of outputs ``(..., O)``."""
        if self._classes and self.axis == 1:
            return f.unflatten(-1, (self._classes, -1)).mT
        return f.unflatten(-1, (-1, self._classes or f.shape[-1]))

    def as_outputs(self, values: Tensor) -> Tensor:
        """The inverse of `by_position`."""
        return (values.mT if self.axis == 1 else values).flatten(-2)

    def given(self, f: Tensor, h: Tensor) -> Choices:
        if self._classes:
            return Choices(self.by_position(f).log_softmax(-1))
        return Choices(f.mT.log_softmax(1).mT[:, :, None])  # the kernel has rows along memory

    def gradient(self, f: Tensor, y: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        if self._classes:
            chosen = y[..., None] == torch.arange(self._classes, device=f.device)
            slopes = self.by_position(f).softmax(-1).neg_().add_(chosen)
            return self.as_outputs(slopes.mul_(y[..., None] != PADDING)), h
        chosen = y.mT == torch.arange(f.shape[2], device=f.device)[:, None]
        return f.mT.softmax(1).neg_().add_(chosen).mT, h

    def arranged(self, y: Tensor, output_shape: tuple[int, ...], final: str | None) -> Self:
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
            return replace(self, _classes=None)
        return replace(self, axis=axes[0], _classes=output_shape[0 if axes[0] == 1 else -1])

    def target_shape(self, output_shape: tuple[int, ...]) -> tuple[int, ...]:
        if self._classes != output_shape[0 if self.axis == 1 else -1]:
            raise InputError(f"X gives outputs of shape {output_shape}, unlike those of the fit.")
        return output_shape[1:] if self.axis == 1 else output_shape[:-1]

    def targets(self, y: Tensor, output_shape: tuple[int, ...]) -> Tensor:
        classes = self._classes or math.prod(output_shape)
        what = f"class numbers from 0 to {classes - 1}, one for each output"
        if self._classes:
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
    applies = ("sigmoid", "softmax", "log_softmax", "log_sigmoid")

    def given(self, f: Tensor, h: Tensor) -> Choices:
        return Choices.binary(f)

    def gradient(self, f: Tensor, y: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        return f.sigmoid().neg_().add_(y).mul_(y != PADDING), h

    def targets(self, y: Tensor, output_shape: tuple[int, ...]) -> Tensor:
        require_whole(y, "0 or 1", 2, padded=True)
        return super().targets(y, output_shape)


@dataclass(frozen=True)
class Poisson(Likelihood):
    """Counts with rate ``exp(f)``."""

    name = "poisson"
    applies = ("exp", "softplus")

    def given(self, f: Tensor, h: Tensor) -> Counts:
        return Counts(f.clamp(max=_LOG_RATE_LIMIT))

    def gradient(self, f: Tensor, y: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        return self.given(f, h).mean.neg_().add_(y), h

    def value_and_gradient(self, f: Tensor, y: Tensor, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # For large counts, the density is the small difference of huge terms.
        value = self.given(f.double(), h).log_prob(y.double()).sum((1, 2))
        return value, *self.gradient(f, y, h)

    def targets(self, y: Tensor, output_shape: tuple[int, ...]) -> Tensor:
        require_whole(y, "counts (whole numbers from 0)")
        return super().targets(y, output_shape)
