"""The estimators' likelihood for a target that is not one symmetric hump."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy import special
from torch import Tensor

from dubiety.data import Data
from dubiety.model.distributions import mixture
from dubiety.model.distributions.compiled.components import Head
from dubiety.model.distributions.compiled.deferred import DeferredMixed, Scales
from dubiety.model.distributions.mixture import Components, Mixed
from dubiety.model.distributions.observation import Observation
from dubiety.model.distributions.support import Support
from dubiety.model.distributions.transform import FAR, Transform
from dubiety.model.likelihoods import compiled, compiled_mixture
from dubiety.model.likelihoods.base import Likelihood, normal_log_prior
from dubiety.model.standardisation import Affine

# The prior of a change in a log scale is normal, with these standard deviations below and above
# zero. The first scales are a rough fit's, so too large; and an idle component must not swell.
_NARROWER, _WIDER = 2.0, 0.5
FIRST_TAIL = -1.2  # heavy enough that no row rules the first steps
_LIGHTEST = 0.02  # a tail that is as good as normal, and that single precision can still divide by


@dataclass(frozen=True, repr=False)
class Mixture(Likelihood):
    """One target, as `Mixed` describes it. One component, no transform and no bounds give a
    location, a scale that depends on the input, and learned tails.

    The outputs are a location and a change in the log scale, which all components share; a logit
    for each atom; and, if there are several components, their own locations, then changes in their
    log scales, then their logits. The hyperparameters are a log scale for each, and the tail.
    """

    name = "mixture"
    has_shape_outputs = True
    transform: Transform
    support: Support
    # What the outputs are added to: for each component, and for the logits each atom too.
    locs: tuple[float, ...] = (0.0,)
    log_scales: tuple[float, ...] = (0.0,)
    logits: tuple[float, ...] = (0.0,)
    tail: float = -1.7  # the mean of the last hyperparameter's normal prior
    gain: float = 0.5  # on a component's own location
    floor: float = 1e-4  # added to each scale
    swing: float = 2.0  # the most by which an input moves a log scale
    heaviest: float = 1.2  # the tail's limit
    # With an exposure: the one that counts as 1, and what `mixture.thinning` takes.
    exposure: float = 1.0
    saturation: float | None = None

    def __repr__(self) -> str:
        count = len(self.locs)
        humps = "one hump" if count == 1 else f"a mixture of {count} humps"
        return ", ".join([" ".join([humps, *self.transform.describe()]), *self.support.describe()])

    @property
    def pure(self) -> bool:
        return False  # it looks at the rows, to skip the intervals

    @property
    def is_identifiable(self) -> bool:
        return len(self.locs) == 1

    @property
    def varies(self) -> bool:
        return True

    @property
    def width(self) -> int:
        """The number of outputs."""
        count = len(self.locs)
        return 2 + len(self.support.atoms) + (3 * count if count > 1 else 0)

    def outputs(self, y: Tensor) -> int:
        return self.width

    def targets(self, y: Tensor, output_shape: tuple[int, ...]) -> Tensor:
        if y[0].numel() != 1 or output_shape != (self.width,):
            raise self._mismatch(y, output_shape, f"one target, and {self.width} outputs")
        return y

    def encode(self, rows: Data) -> Tensor:
        y = rows.y[:, 0].double()
        if rows.exposure is None:
            return mixture.encode(y, self.transform, self.support, rows.censored)
        share = mixture.thinning(rows.exposure / self.exposure, self.saturation)
        multiplier = rows.exposure / self.exposure / share
        encoded = mixture.encode(
            mixture.divided(y, multiplier), self.transform, self.support, rows.censored
        )
        encoded[:, mixture.LOG_WIDTH] -= multiplier.log()
        encoded[:, mixture.CONSTANT] += share.log()
        encoded[:, mixture.OTHERWISE] = (y == 0) * (1 / share - 1)
        return encoded

    def given(self, f: Tensor, h: Tensor) -> Mixed:
        count, atoms = len(self.locs), len(self.support.atoms)
        loc, change, logits, own = f.tensor_split([1, 2, 2 + atoms], 2)
        if count > 1:
            offsets, changes, odds = own.chunk(3, 2)
            loc, change = loc + self.gain * offsets, change + changes
        else:
            odds = torch.zeros_like(loc)
        shares = (torch.cat([odds, logits], 2) + f.new_tensor(self.logits)).softmax(2)
        change = self.swing * (change / self.swing).tanh() if self.swing else 0 * change
        scale = (f.new_tensor(self.log_scales) + h[:, None, :-1] + change).exp() + self.floor
        tail = (self.heaviest * h[:, None, -1:].sigmoid() + _LIGHTEST).expand(len(f), 1, 1)
        parts = Components(loc + f.new_tensor(self.locs), scale, shares[..., :count], tail)
        return Mixed(
            parts, shares[..., count:], self.transform, self.support, self.saturation, self.exposure
        )

    def deferred(
        self, f: Tensor, h: Tensor, build: Callable[[Tensor], Observation], units: Affine | None
    ) -> DeferredMixed | None:
        if units or not self._scales.are_compiled:
            return None
        values = h.numpy().astype(float)
        tail = self.heaviest * special.expit(values[:, -1]) + _LIGHTEST
        return DeferredMixed(
            build, f, self._head, values, tail, self._scales, self.saturation, self.exposure
        )

    def log_prob(self, f: Tensor, y: Tensor, h: Tensor) -> Tensor:
        return self.given(f, h).encoded_log_prob(y.to(f))

    def kernel(self, columns: int) -> compiled.Kernel:
        return compiled.Kernel(compiled_mixture.gradient, self._settings)

    def start(self, f: Tensor, y: Tensor) -> Tensor:
        """Each component is at least as wide as the rows' distance from the nearest of them."""
        h = f.new_tensor([*[0.0] * len(self.locs), FIRST_TAIL]).repeat(len(f), 1)
        loc = self.given(f, h).components.loc
        low, high = y[:, mixture.LOW, None], y[:, mixture.HIGH, None]
        counted = (y[:, mixture.ATOMS :].sum(1) == 0) & (y[:, mixture.LOW] < FAR)
        if counted.any():
            misses = (loc.clamp(low, high) - loc).square().amin(2)[:, counted].mean(1, keepdim=True)
            h[:, :-1] = (0.5 * misses.log() - f.new_tensor(self.log_scales)).clamp(min=0)
        return h

    def log_prior(self, h: Tensor) -> Tensor:
        levels, middle = h[:, :-1], (_NARROWER + _WIDER) / 2
        even = levels * middle / _NARROWER + levels.clamp(min=0) * (
            middle / _WIDER - middle / _NARROWER
        )
        return normal_log_prior(even, 0, middle) + normal_log_prior(h[:, -1:], self.tail, 1.0)

    def prior_gradient(self, h: Tensor) -> Tensor:
        slopes = (h / -(_NARROWER**2)).minimum(h / -(_WIDER**2))
        slopes[:, -1] = self.tail - h[:, -1]
        return slopes

    def normal_prior(self) -> Tensor:
        levels = [(0.0, _NARROWER**-2, _WIDER**-2)] * len(self.locs)
        return torch.tensor([*levels, (self.tail, 1.0, 1.0)], device="cpu").T

    def noise_levels(self, h: Tensor) -> Tensor:
        return h[:, :-1]

    def for_warm_start(self) -> Self:
        return replace(self, swing=0.0)

    @cached_property
    def _head(self) -> Head:
        locs, log_scales, logits, numbers = self._settings
        return Head(locs, log_scales, logits, *numbers[:3].tolist())

    @cached_property
    def _scales(self) -> Scales:
        return Scales(self.transform, self.support)

    @cached_property
    def _settings(self) -> tuple[np.ndarray, ...]:
        numbers = (self.gain, self.floor, self.swing, self.heaviest, _LIGHTEST)
        return tuple(np.array(v, float) for v in (self.locs, self.log_scales, self.logits, numbers))
