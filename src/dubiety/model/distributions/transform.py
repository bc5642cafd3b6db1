"""The scale on which a target's noise is simplest."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

# Stands for infinity on the standard scale, in single precision too.
FAR = 1e6


@dataclass(frozen=True)
class Transform:
    """A rising map of the targets to ``z``, which then has `centre` 0 and `scale` 1.

    With ``v = (y - origin) / unit`` it is ``sign(v) ((1 + |v|)**power - 1) / power`` (John and
    Draper 1980): the identity at a `power` of 1, and a logarithm at 0. Beyond a `reach` of ``|v|``,
    which lies past all the training rows, it goes on straight. So the moments are finite, and
    come from where there are data. A `power` of `None` stands for ``logit(v)``.
    """

    origin: float = 0.0
    unit: float = 1.0
    power: float | None = 1.0
    reach: float = 1.0
    centre: float = 0.0
    scale: float = 1.0

    def fitted(self, y: Tensor) -> Self:
        """With the `reach`, `centre` and `scale` that suit these targets."""
        raw = replace(self, reach=1.2 * float(((y - self.origin) / self.unit).abs().max()))
        z = raw._unscaled(y)
        size = float(z.abs().max()) or 1.0  # divided out, so that squares cannot overflow
        # A few far outcomes must not shrink the rest to nothing.
        low, centre, high = np.quantile((z / size).numpy(), [0.1, 0.5, 0.9]).tolist()
        scale = min(float((z / size).std(correction=0)), high - low or math.inf)
        return replace(raw, centre=centre * size, scale=(scale or 1.0) * size)

    def inward(self, y: Tensor) -> Tensor:
        """``z``, which is at most `FAR` in size."""
        z = (self._unscaled(y) - self.centre) / self.scale
        return z.where(y.isfinite(), y).clamp(-FAR, FAR)

    def outward(self, z: Tensor) -> Tensor:
        u, power = self.centre + self.scale * z, self.power
        if power is None:
            v = u.sigmoid()
        elif power == 1:
            v = u
        else:
            size = u.abs()
            held = size.clamp(max=self._bent_reach)
            v = (1 + power * held) ** (1 / power) - 1 if power else held.expm1()
            v = v.add(size - held, alpha=(1 + self.reach) ** (1 - power)).copysign(u)
        return self.origin + self.unit * v

    def log_slope(self, y: Tensor) -> Tensor:
        """``log(dz / dy)``."""
        v = (y - self.origin) / self.unit
        if self.power is None:
            slope = -(v * (1 - v)).clamp(min=1e-300).log()
        else:
            slope = (self.power - 1) * v.abs().clamp(max=self.reach).log1p()
        return slope - y.new_tensor([self.unit, self.scale]).log().sum()

    def describe(self) -> list[str]:
        names = {None: "logit", 0: "log", 0.5: "square-root", 0.25: "fourth-root"}
        return [] if self.power == 1 else [f"on a {names[self.power]} scale"]

    def _unscaled(self, y: Tensor) -> Tensor:
        v = (y - self.origin) / self.unit
        if self.power is None:
            return v.clamp(0, 1).logit()
        if self.power == 1:
            return v
        held = v.abs().clamp(max=self.reach)
        beyond = (v.abs() - held) * (1 + self.reach) ** (self.power - 1)
        return (self._bent(held) + beyond).copysign(v)

    @property
    def _bent_reach(self) -> float:
        log = math.log1p(self.reach)
        return math.expm1(self.power * log) / self.power if self.power else log

    def _bent(self, size: Tensor) -> Tensor:
        return (self.power * size.log1p()).expm1() / self.power if self.power else size.log1p()
