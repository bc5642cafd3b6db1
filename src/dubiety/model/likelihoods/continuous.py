"""Likelihoods of real targets: a location from the network, plus noise."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dubiety.errors import InputError, InputTypeError, require_positive
from dubiety.model.distributions.compiled.components import Head
from dubiety.model.distributions.compiled.deferred import DeferredLocationScale
from dubiety.model.distributions.observation import LOG_ROOT_TWO_PI, LocationScale, Observation
from dubiety.model.distributions.support import coarse_step
from dubiety.model.likelihoods import compiled
from dubiety.model.likelihoods.base import Likelihood
from dubiety.model.standardisation import Affine
from dubiety.runtime.storage import UNSAVED

# Input-dependent noise stays within a factor exp(_SWING) of the overall level, however far an
# input lies from the data.
_SWING = 2.0
# Normal priors, as (mean, standard deviation): of the log of the noise as a share of the
# targets' spread, and of log(df - 2).
_NOISE_PRIOR = (-1.0, 2.0)
_TAIL_PRIOR = (math.log(6), 1.0)


def _floor(target: Tensor) -> float:
    """The least scale for a rounded target, such as a rating; zero for any other.

    Flexible noise would otherwise collapse onto the repeated values, where the density has no
    bound. At this scale a density times the rounding step is at most 1, as a probability is.
    """
    return coarse_step(target.double().numpy(force=True)) / math.sqrt(2 * math.pi)


@dataclass(frozen=True, eq=False)
class NoiseScales:
    """What a likelihood takes from the targets, once it is bound to them."""

    offset: Tensor  # (T,): the log scale when the hyperparameters are zero
    floor: Tensor  # (T,): added to the scale
    unit: Tensor  # (T,): the user's units in one of ours
    mean: Tensor  # (H,): the hyperparameters' normal prior
    precision: Tensor
    swing: float  # the most by which an input moves the log scale


@dataclass(frozen=True, kw_only=True)
class Continuous(Likelihood):
    """``y = f + scale * noise``, where the noise is normal or Student's t.

    Args:
        per_output: Whether each target has a learned scale of its own, or all share one.
        noise_prior: The scale's prior, in the targets' units: any object with ``log_prob(scale)``,
            such as ``torch.distributions.HalfCauchy(2.5)``. By default, a broad log-normal.
        scales: What the fit takes from the targets. Leave it unset.
    """

    outputs_are_means = True
    per_output: bool = True
    noise_prior: Any = field(default=None, metadata=UNSAVED)
    scales: Any = field(default=None, repr=False, compare=False)  # set by `bind`

    def __post_init__(self) -> None:
        if self.noise_prior is not None and not hasattr(self.noise_prior, "log_prob"):
            raise InputTypeError("noise_prior must be a distribution with a log_prob method.")
        support = getattr(self.noise_prior, "support", None)
        if support is not None and not support.check(torch.tensor([1e-30, 1e30])).all():
            raise InputError("noise_prior must be defined for every positive scale.")
        if self.fixed_scale is not None:
            require_positive("The noise level", self.fixed_scale)
            if self.noise_prior is not None:
                raise InputError("Give a fixed noise level or a noise_prior, not both.")

    @property
    def pure(self) -> bool:
        return super().pure and self.noise_prior is None  # that checks its arguments on the host

    @property
    def fixed_scale(self) -> float | None:
        return None

    @property
    def varies(self) -> bool:
        """Whether the network has a second half of outputs, which move the log scale."""
        return False

    @property
    def fixed_df(self) -> float | None:
        """The degrees of freedom: infinite for normal noise, and `None` if they are learned."""
        return math.inf

    @property
    def learns_tails(self) -> bool:
        return self.fixed_df is None

    def degrees(self, h: Tensor) -> Tensor | None:
        """The degrees of freedom ``(S, 1, 1)``; `None` for normal noise."""
        if self.fixed_df is None:
            return h[:, -1:, None].exp() + 2
        return None if self.fixed_df == math.inf else h.new_full((len(h), 1, 1), self.fixed_df)

    def bind(self, y: Tensor, unit: Tensor) -> Self:
        """This likelihood for targets ``(N, T)`` that have been divided by `unit` ``(T,)``."""
        spread = y.double().std(0, correction=0)
        log_spread = spread.where(spread > 0, 1).log()
        if self.fixed_scale is not None:
            offset, priors = math.log(self.fixed_scale) - unit.log(), []
        elif self.per_output:
            offset, priors = log_spread, [_NOISE_PRIOR] * y.shape[1]
        else:
            offset, priors = (log_spread + unit.log()).mean() - unit.log(), [_NOISE_PRIOR]
        mean, std = y.new_tensor(priors + [_TAIL_PRIOR] * self.learns_tails).reshape(-1, 2).T
        can_spike = self.varies or self.fixed_df != math.inf
        guarded = can_spike and self.fixed_scale is None and self.noise_prior is None
        floor = y.new_tensor([_floor(column) if guarded else 0 for column in y.T])
        if len(priors) < 2 and (offset == offset[0]).all() and not floor.any():
            offset, floor, unit = offset[:1], floor[:1], unit[:1]  # for any number of outputs
        swing = self.scales.swing if self.scales else _SWING if self.varies else 0.0
        return replace(self, scales=NoiseScales(offset.to(y), floor, unit, mean, std**-2, swing))

    def outputs(self, y: Tensor) -> int:
        return y[0].numel() * (2 if self.varies else 1)

    def for_warm_start(self) -> Self:
        # Input-dependent noise would explain away the rows that are not yet fitted.
        return replace(self, scales=replace(self.scales, swing=0.0))

    def target_shape(self, output_shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.varies or len(self.scales.offset) > 1:
            raise InputError(
                f"X gives outputs of shape {output_shape}, unlike those of the fit, and each "
                "output has a noise level of its own. Fit with per_output=False."
            )
        return output_shape

    def targets(self, y: Tensor, output_shape: tuple[int, ...]) -> Tensor:
        if not self.varies:
            return super().targets(y, output_shape)
        if output_shape != (2 * y[0].numel(),):
            need = "two outputs for each target: all the means, then all the log noise offsets"
            raise self._mismatch(y, output_shape, need)
        return y

    def start(self, f: Tensor, y: Tensor) -> Tensor:
        h = self.scales.mean.repeat(len(f), 1)
        if self.fixed_scale is None:
            errors = (y - f[..., : y.shape[1]]).square().mean(1)
            shares = (0.5 * errors.log() - self.scales.offset).clamp(min=-10)
            self.noise_levels(h).copy_(shares if self.per_output else shares.mean(1, keepdim=True))
        return h

    def given(self, f: Tensor, h: Tensor) -> LocationScale:
        loc, log_scale = f, self.scales.offset.to(f)[None, None]
        if self.fixed_scale is None:
            log_scale = log_scale + self.noise_levels(h)[:, None]
        if self.varies:
            loc, offset = f.chunk(2, 2)
            if swing := self.scales.swing:
                log_scale = torch.add(log_scale, (offset / swing).tanh(), alpha=swing)
        return LocationScale(loc, log_scale.exp() + self.scales.floor, self.degrees(h))

    def deferred(
        self, f: Tensor, h: Tensor, build: Callable[[Tensor], Observation], units: Affine | None
    ) -> DeferredLocationScale | None:
        if f.shape[2] != 1 + self.varies:
            return None
        levels = h.numpy().astype(float) if self.fixed_scale is None else np.zeros((len(h), 1))
        df = self.degrees(h.double())
        degrees = None if df is None else df.numpy().ravel()
        shift, unit = (units.shift.item(), units.scale.item()) if units else (0.0, 1.0)
        return DeferredLocationScale(build, f, self._head, levels, degrees, shift, unit)

    @cached_property
    def _head(self) -> Head:
        """That of a single target."""
        scales, zero = self.scales, np.zeros(1)
        offset = np.array(scales.offset.tolist())
        return Head(zero, offset, zero, 0.0, scales.floor.item(), float(scales.swing))

    def kernel(self, columns: int) -> compiled.Kernel:
        scales = self.scales
        base, floor = scales.offset.numpy(), scales.floor.numpy()
        if len(base) < columns:
            base, floor = base.repeat(columns), floor.repeat(columns)
        levels, df = len(scales.mean) - self.learns_tails, float(self.fixed_df or 0)
        return compiled.Kernel(compiled.location_scale, (base, floor, levels, scales.swing, df))

    def log_prior(self, h: Tensor) -> Tensor:
        c = self.scales
        terms = 0.5 * (c.precision.log() - c.precision * (h - c.mean).square()) - LOG_ROOT_TWO_PI
        if self.noise_prior is not None:
            levels = self.noise_levels(h)
            log_scale = levels + (c.offset + c.unit.log())[: levels.shape[1]].to(h)
            scale = log_scale.nan_to_num().clamp(-80, 80).exp()  # a diverged chain must not raise
            given = self.noise_prior.log_prob(scale) + log_scale  # with the Jacobian
            terms = torch.cat([given, terms[:, levels.shape[1] :]], 1)
        return terms.sum(1)

    def prior_gradient(self, h: Tensor) -> Tensor:
        if self.is_built_in and self.noise_prior is None:
            return (self.scales.mean - h).mul_(self.scales.precision)
        return super().prior_gradient(h)

    def normal_prior(self) -> Tensor | None:
        mean, precision = self.scales.mean, self.scales.precision
        return torch.stack([mean, precision, precision]) if self.noise_prior is None else None

    def noise_levels(self, h: Tensor) -> Tensor:
        return h[:, :-1] if self.learns_tails else h


@dataclass(frozen=True)
class Gaussian(Continuous):
    """Normal noise.

    Args:
        std: Fixes its standard deviation, which is otherwise learned.
        per_output: Whether each target has a learned scale of its own, or all share one.
        noise_prior: The scale's prior, in the targets' units: any object with ``log_prob(scale)``,
            such as ``torch.distributions.HalfCauchy(2.5)``. By default, a broad log-normal.
        scales: What the fit takes from the targets. Leave it unset.
    """

    name = "gaussian"
    std: float | None = None

    @property
    def fixed_scale(self) -> float | None:
        return self.std


@dataclass(frozen=True)
class Heteroscedastic(Continuous):
    """Normal noise that depends on the input.

    The network has two outputs for each target: all the means ``m``, then all the offsets ``o``.
    The log standard deviation is a learned level plus ``2 tanh(o / 2)``.

    Args:
        per_output: Whether each target has a learned scale of its own, or all share one.
        noise_prior: The scale's prior, in the targets' units: any object with ``log_prob(scale)``,
            such as ``torch.distributions.HalfCauchy(2.5)``. By default, a broad log-normal.
        scales: What the fit takes from the targets. Leave it unset.
    """

    name = "heteroscedastic"

    @property
    def varies(self) -> bool:
        return True


@dataclass(frozen=True)
class StudentT(Continuous):
    """Heavy-tailed noise.

    Args:
        df: The degrees of freedom: above 2, so that the variance is finite. By default, learned.
        scale: Fixes the scale, which is otherwise learned.
        heteroscedastic: Whether the scale depends on the input, as in `Heteroscedastic`.
        per_output: Whether each target has a learned scale of its own, or all share one.
        noise_prior: The scale's prior, in the targets' units: any object with ``log_prob(scale)``,
            such as ``torch.distributions.HalfCauchy(2.5)``. By default, a broad log-normal.
        scales: What the fit takes from the targets. Leave it unset.
    """

    name = "student_t"
    df: float | None = None
    scale: float | None = None
    heteroscedastic: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.df is not None:
            require_positive("df", self.df, above=2)

    @property
    def fixed_scale(self) -> float | None:
        return self.scale

    @property
    def varies(self) -> bool:
        return self.heteroscedastic

    @property
    def fixed_df(self) -> float | None:
        return self.df
