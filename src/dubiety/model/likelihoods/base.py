"""What every likelihood provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from dubiety.errors import InputError
from dubiety.model.distributions.observation import PADDING, Observation


class Likelihood(ABC):
    """The density of targets ``y (N, T)`` given outputs ``f (S, N, O)``.

    A likelihood may have unconstrained hyperparameters ``h (S, H)``, such as a log noise level,
    which are inferred along with the weights.
    """

    name: ClassVar[str]
    # Final operations of a network that this likelihood would apply a second time.
    applies: ClassVar[tuple[str, ...]] = ()

    # Whether its gradients depend on nothing but their arguments.
    pure: ClassVar[bool] = True

    @abstractmethod
    def given(self, f: Tensor, h: Tensor) -> Observation:
        """The distribution of the targets."""

    def gradient(self, f: Tensor, y: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of the summed log density, with respect to `f` and to `h`."""
        by_f, by_h = differentiate(lambda f, h: self.given(f, h).log_prob(y), f, h)
        return by_f, by_h

    def value_and_gradient(self, f: Tensor, y: Tensor, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The summed log density ``(S,)`` in float64, followed by its two gradients."""
        value = self.given(f, h).log_prob(y).sum((1, 2), dtype=torch.float64)
        return value, *self.gradient(f, y, h)

    def arranged(self, y: Tensor, output_shape: tuple[int, ...], final: str | None) -> Self:
        """This likelihood for a network whose `final` operation makes such outputs."""
        return self

    def target_shape(self, output_shape: tuple[int, ...]) -> tuple[int, ...]:
        """That of one row's targets, for outputs of another shape than in the fit."""
        return output_shape

    def targets(self, y: Tensor, output_shape: tuple[int, ...]) -> Tensor:
        """`y`, checked against the shape of one row's output. Nothing broadcasts."""
        if _squeezed(y.shape[1:]) != _squeezed(output_shape):
            raise self._mismatch(y, output_shape, "one output for each target")
        return y

    def start(self, f: Tensor, y: Tensor) -> Tensor:
        """Hyperparameters ``(S, H)`` that suit the outputs `f`."""
        return f.new_zeros(len(f), 0)

    def log_prior(self, h: Tensor) -> Tensor:
        """The log density ``(S,)`` of the hyperparameters."""
        return h.new_zeros(len(h))

    def prior_gradient(self, h: Tensor) -> Tensor:
        return torch.zeros_like(h)

    def for_warm_start(self) -> Self:
        """A version that is safe to optimise from a random start."""
        return self

    def _mismatch(self, y: Tensor, output_shape: tuple[int, ...], need: str) -> InputError:
        return InputError(
            f"y has shape {tuple(y.shape)} and the network's output {(len(y), *output_shape)}, "
            f"but the {self.name} likelihood needs {need}."
        )


@dataclass(frozen=True, eq=False)
class Wrapper(Likelihood):
    """The `inner` likelihood, whose gradient a subclass changes."""

    inner: Likelihood

    @property
    def pure(self) -> bool:  # type: ignore[override]
        return self.inner.pure

    def given(self, f: Tensor, h: Tensor) -> Observation:
        return self.inner.given(f, h)

    def prior_gradient(self, h: Tensor) -> Tensor:
        return self.inner.prior_gradient(h)


def differentiate(function: Callable[..., Tensor], *arguments: Tensor) -> tuple[Tensor, ...]:
    """The gradients of the sum of `function`, by autograd."""
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [argument.detach().clone().requires_grad_() for argument in arguments]
        return torch.autograd.grad(function(*leaves).sum(), leaves, materialize_grads=True)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def require_whole(y: Tensor, what: str, below: float = math.inf, padded: bool = False) -> None:
    """Refuse targets that are not whole numbers from 0 up to but excluding `below`."""
    values = y.double()
    wrong = (values < 0) | (values >= below) | (values != values.floor())
    if padded:
        wrong &= values != PADDING
    if wrong.any():
        place = tuple(wrong.nonzero()[0].tolist())
        raise InputError(f"y must hold {what}, but row {place[0]} has {float(values[place]):g}.")
