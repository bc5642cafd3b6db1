"""Likelihoods of classes and counts."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dubiety.families import Choices, Counts
from dubiety.likelihoods.base import Likelihood, require_whole
from dubiety.storage import storable

# Rates are held below exp(40), so that an extrapolating network gives finite moments.
_LOG_RATE_LIMIT = 40.0


@storable
@dataclass(frozen=True)
class Categorical(Likelihood):
    """``p(y = c) = softmax(f)[c]``. Targets are class numbers from 0, or one-hot rows."""

    name = "categorical"
    applies = ("softmax", "sigmoid")

    def given(self, f: Tensor, h: Tensor) -> Choices:
        return Choices(f.mT.log_softmax(1).mT[:, :, None])

    def gradient(self, f: Tensor, y: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        chosen = y.mT == torch.arange(f.shape[2], device=f.device)[:, None]
        return f.mT.softmax(1).neg_().add_(chosen).mT, h

    def targets(self, y: Tensor, output_shape: tuple[int, ...]) -> Tensor:
        classes = math.prod(output_shape)
        if classes == 1:
            raise self._mismatch(y, output_shape, "a logit for each class; 'bernoulli' takes one")
        if y.shape[1:] == (classes,) and ((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all():
            y = y.long().argmax(1)
        if y.numel() != len(y) or classes != max(output_shape):
            raise self._mismatch(y, output_shape, "one class number and one row of logits a row")
        require_whole(y, f"class numbers from 0 to {classes - 1}, one for each output", classes)
        return y.reshape(-1).long()


@storable
@dataclass(frozen=True)
class Bernoulli(Likelihood):
    """``p(y = 1) = sigmoid(f)``, for one label or several independent ones."""

    name = "bernoulli"
    applies = ("sigmoid", "softmax", "log_softmax", "log_sigmoid")

    def given(self, f: Tensor, h: Tensor) -> Choices:
        return Choices.binary(f)

    def gradient(self, f: Tensor, y: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        return f.sigmoid().neg_().add_(y), h

    def targets(self, y: Tensor, output_shape: tuple[int, ...]) -> Tensor:
        require_whole(y, "0 or 1", 2)
        return super().targets(y, output_shape)


@storable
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
