"""From raw inputs to distributions of targets."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dubiety import data as rows
from dubiety.data import Data, Inputs
from dubiety.errors import InputError, NumericalError
from dubiety.model.distributions.compiled import deferred
from dubiety.model.distributions.observation import Observation
from dubiety.model.likelihoods import Likelihood
from dubiety.model.standardisation import Units
from dubiety.network import Network


@dataclass(frozen=True)
class Predictor:
    """The part of a model that outlives its data: from raw inputs to distributions of targets."""

    network: Network
    likelihood: Likelihood
    units: Units
    target_shape: tuple[int, ...]
    columns: list[str] | None = None

    def inputs(self, x: Any) -> Inputs:
        """Raw inputs, checked and made ready for the network."""
        return self.adapted_to(x)[1]

    def adapted_to(self, x: Any) -> tuple["Predictor", Inputs]:
        """This predictor for inputs like `x`, which may be longer than the fit's; and `inputs`."""
        if self.columns and (given := rows.column_names(x)):
            if absent := [repr(name) for name in self.columns if name not in given]:
                raise InputError(f"X lacks columns that the fit had: {', '.join(absent)}.")
            x = x[self.columns]
        x = rows.as_inputs(x)
        if projection := self.units.projection:
            return self, self.network.cast(self.units.inward(projection.checked(x)))
        network, shape = self.network.adapted_to(x), self.target_shape
        if network.output_shape != self.network.output_shape:
            shape = self.likelihood.target_shape(network.output_shape)
        suited = (
            self if network is self.network else replace(self, network=network, target_shape=shape)
        )
        return suited, network.cast(self.units.inward(x))

    def inward(self, data: Data) -> Data:
        """Raw training rows, checked and in the model's units, with encoded targets."""
        predictor, x = self.adapted_to(data.x)
        network, data = predictor.network, data.beside(x, predictor.network.device)
        y = self.likelihood.targets(data.y, network.output_shape).reshape(len(data), -1)
        y = self.units.targets.inward(y) if self.units.targets else y
        weight = None if data.weight is None else data.weight.to(network.dtype)
        return Data(x, self.likelihood.encode(replace(data, y=y)).to(network.dtype), weight=weight)

    def given(self, f: Tensor, h: Tensor) -> Observation:
        """The targets' distribution in the user's units, in float64."""
        self.require_finite(f)
        return self._family(h, f)

    def deferred(self, f: Tensor, h: Tensor) -> Observation:
        """As `given`, with compiled moments and quantiles where the likelihood has them."""
        self.require_finite(f)
        build = partial(self._family, h)
        if self.likelihood.is_built_in and deferred.applies(f, h):
            return self.likelihood.deferred(f, h, build, self.units.targets) or build(f)
        return build(f)

    def require_finite(self, f: Tensor) -> None:
        if torch.compiler.is_exporting():
            return
        if not math.isfinite(f.sum().item()) and not f.isfinite().all():  # the sum is quicker
            raise NumericalError(
                "The network's output is not finite for some rows of X. They are too large for "
                f"{f.dtype}, or outside the network's domain."
            )

    def outward(self, family: Observation) -> Observation:
        """`family`, moved from the model's units to the user's."""
        if self.units.targets:
            return family.affine(self.units.targets.shift, self.units.targets.scale)
        return family

    def _family(self, h: Tensor, f: Tensor) -> Observation:
        return self.outward(self.likelihood.given(f.double(), h.double()))
