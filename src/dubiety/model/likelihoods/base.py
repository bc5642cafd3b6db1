"""What every likelihood provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from dubiety.data import Data
from dubiety.errors import InputError
from dubiety.model.distributions.observation import LOG_ROOT_TWO_PI, PADDING, Observation
from dubiety.model.likelihoods.compiled import Kernel
from dubiety.model.standardisation import Affine
from dubiety.runtime.jit import compilable

Gradients = tuple[Tensor, Tensor]


class Likelihood(ABC):
    """The density of targets ``y (N, T)`` given outputs ``f (S, N, O)``, for ``S`` draws.

    A subclass needs only `given`. It may have unconstrained hyperparameters ``h (S, H)``, such as
    a log noise level, which are inferred along with the weights: see `start` and `log_prior`.
    """

    name: ClassVar[str] = "custom"
    # Final operations of a network that this likelihood would apply a second time.
    applies: ClassVar[tuple[str, ...]] = ()
    # Whether the first T outputs are the targets' means, so that the last layer can take on
    # their units.
    outputs_are_means: ClassVar[bool] = False
    # Whether the outputs are logits, and the targets class numbers.
    has_classes: ClassVar[bool] = False
    # Whether the outputs describe a shape, and mean nothing to a user one by one.
    has_shape_outputs: ClassVar[bool] = False

    @abstractmethod
    def given(self, f: Tensor, h: Tensor) -> Observation:
        """The distribution of the targets."""

    def deferred(
        self, f: Tensor, h: Tensor, build: Callable[[Tensor], Observation], units: Affine | None
    ) -> Observation | None:
        """Any quicker form of ``build(f)``, which is `given` in the user's `units`."""
        return None

    @property
    def is_built_in(self) -> bool:
        """Whether closed forms may stand in for `given`, which a subclass may have changed."""
        return type(self).__module__.startswith("dubiety.")

    @property
    def pure(self) -> bool:
        """Whether its gradients are tensor operations that depend only on their arguments."""
        return self.is_built_in

    @property
    def is_identifiable(self) -> bool:
        """Whether different fits give each output one meaning, so that they can be averaged."""
        return True

    # From the user's targets to those of the fit.

    def outputs(self, y: Tensor) -> int:
        """How many outputs a network needs for targets ``(N, ...)``."""
        return y[0].numel()

    def for_network(self, y: Tensor, output_shape: tuple[int, ...], final: str | None) -> Self:
        """This likelihood for a network whose `final` operation makes such outputs."""
        return self

    def target_shape(self, output_shape: tuple[int, ...]) -> tuple[int, ...]:
        """That of one row's targets, for outputs of another shape than in the fit."""
        return output_shape

    def targets(self, y: Tensor, output_shape: tuple[int, ...]) -> Tensor:
        """`y`, checked against the shape of one row's output. Nothing broadcasts."""
        if squeezed(y.shape[1:]) != squeezed(output_shape):
            raise self._mismatch(y, output_shape, "one output for each target")
        return y

    def bind(self, y: Tensor, unit: Tensor) -> Self:
        """This likelihood for targets ``(N, T)`` that have been divided by `unit` ``(T,)``."""
        return self

    def encode(self, rows: Data) -> Tensor:
        """The `y` that `log_prob` and `gradient` take, for rows with flat, checked targets."""
        for name, given in (("exposure", rows.exposure), ("censored", rows.censored)):
            if given is not None:
                raise InputError(
                    f"The {self.name} likelihood cannot take {name}. Use likelihood='auto', with "
                    "a method that takes any likelihood."
                )
        return rows.y

    # The density. `weight` is ``(N,)``, or `None` if each row counts once.

    def log_prob(self, f: Tensor, y: Tensor, h: Tensor) -> Tensor:
        """The log density ``(S, N)`` of each row of encoded targets."""
        return self.given(f, h).row_log_prob(y)

    def gradient(self, f: Tensor, y: Tensor, h: Tensor, weight: Tensor | None = None) -> Gradients:
        """The gradients of the weighted sum of `log_prob`, with respect to `f` and to `h`."""
        if self.is_built_in and (found := self._closed_form(f, y, h, weight)):
            return found
        by_f, by_h = differentiate(lambda f, h: weighted(self.log_prob(f, y, h), weight), f, h)
        return by_f, by_h

    def value_and_gradient(
        self, f: Tensor, y: Tensor, h: Tensor, weight: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """That sum ``(S,)`` in float64, followed by its two gradients."""
        if self.is_built_in and (found := self._compiled(f, y, h, weight)):
            return found
        value = weighted(self.log_prob(f.double(), y.double(), h.double()), weight).sum(1)
        return value, *self.gradient(f, y, h, weight)

    def _closed_form(
        self, f: Tensor, y: Tensor, h: Tensor, weight: Tensor | None
    ) -> Gradients | None:
        """A quicker `gradient`, if there is one."""
        found = self._compiled(f, y, h, weight)
        return found[1:] if found else None

    def _compiled(
        self, f: Tensor, y: Tensor, h: Tensor, weight: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """A quicker `value_and_gradient`, if there is one."""
        kernel = self.kernel(y.shape[1]) if compilable(f) else None
        return kernel(f, y.to(f), h, weight) if kernel else None

    def kernel(self, columns: int) -> Kernel | None:
        """Any compiled `value_and_gradient`, for encoded targets of so many `columns`."""
        return None

    # Hyperparameters, and the start of a fit.

    def start(self, f: Tensor, y: Tensor) -> Tensor:
        """Hyperparameters ``(S, H)`` that suit the outputs `f`."""
        return f.new_zeros(len(f), 0)

    def log_prior(self, h: Tensor) -> Tensor:
        """The log density ``(S,)`` of the hyperparameters."""
        return h.new_zeros(len(h))

    def prior_gradient(self, h: Tensor) -> Tensor:
        return differentiate(self.log_prior, h)[0] if h.shape[1] else h

    def normal_prior(self) -> Tensor | None:
        """``(3, H)``: each hyperparameter's mode, and its precisions below and above that.

        It is `None` unless that is all of `log_prior`.
        """
        return None

    def noise_levels(self, h: Tensor) -> Tensor:
        """A view of the hyperparameters that are logs of the noise's scale. There may be none."""
        return h[:, :0]

    def initial_outputs(self, y: Tensor, outputs: int) -> Tensor | None:
        """So many `outputs` to start from, if zero is too far for the optimiser to walk from."""
        return None

    @property
    def varies(self) -> bool:
        """Whether some outputs set the noise's scale, which `for_warm_start` then holds still."""
        return False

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
    def pure(self) -> bool:
        return self.inner.pure

    def given(self, f: Tensor, h: Tensor) -> Observation:
        return self.inner.given(f, h)

    def log_prob(self, f: Tensor, y: Tensor, h: Tensor) -> Tensor:
        return self.inner.log_prob(f, y, h)

    def prior_gradient(self, h: Tensor) -> Tensor:
        return self.inner.prior_gradient(h)


def weighted(rows: Tensor, weight: Tensor | None) -> Tensor:
    """Values ``(S, N)`` or ``(S, N, O)``, times each row's weight."""
    if weight is None:
        return rows
    return rows * (weight if rows.ndim == 2 else weight[:, None])


def differentiate(function: Callable[..., Tensor], *arguments: Tensor) -> tuple[Tensor, ...]:
    """The gradients of the sum of `function`, by autograd."""
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [argument.detach().clone().requires_grad_() for argument in arguments]
        if not (total := function(*leaves).sum()).requires_grad:
            return tuple(map(torch.zeros_like, arguments))
        return torch.autograd.grad(total, leaves, materialize_grads=True)


def squeezed(shape: tuple[int, ...]) -> list[int]:
    """`shape` without its axes of length 1."""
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


def normal_log_prior(h: Tensor, mean: float, std: float) -> Tensor:
    """The log density ``(S,)`` of independent normal hyperparameters."""
    return (-0.5 * ((h - mean) / std).square() - math.log(std) - LOG_ROOT_TWO_PI).sum(1)
