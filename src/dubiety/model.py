"""The probabilistic model: a network, a likelihood and a prior, and their one log joint."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from dubiety import data as rows
from dubiety.data import Data, Inputs
from dubiety.errors import InputError, NumericalError
from dubiety.families import Family, LocationScale
from dubiety.likelihoods import Continuous, Likelihood, Poisson
from dubiety.network import Network
from dubiety.priors import Hierarchical, Prior
from dubiety.priors.base import Density, NormalDensity
from dubiety.priors.hierarchical import GroupDensity
from dubiety.units import Units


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
        if self.columns and (given := rows.column_names(x)):
            if absent := [repr(name) for name in self.columns if name not in given]:
                raise InputError(f"X lacks columns that the fit had: {', '.join(absent)}.")
            x = x[self.columns]
        x = rows.as_inputs(x)
        self.network.check(x)
        return self.network.cast(self.units.inward(x))

    def given(self, f: Tensor, h: Tensor) -> Family:
        """The targets' distribution in the user's units, in float64."""
        self.require_finite(f)
        return self.outward(self.likelihood.given(f.double(), h.double()))

    def require_finite(self, f: Tensor) -> None:
        if not f.isfinite().all():
            raise NumericalError(
                "The network's output is not finite for some rows of X. They are too large for "
                f"{self.network.dtype}, or outside the network's domain."
            )

    def outward(self, family: Family) -> Family:
        """`family`, moved from the model's units to the user's."""
        if self.units.targets and isinstance(family, LocationScale):
            return family.affine(self.units.targets.shift, self.units.targets.scale)
        return family


@dataclass(frozen=True)
class Model:
    """The joint density of data and a *state*: the weights, then the likelihood's hyperparameters.

    States come in stacks ``(S, D + H)``. `data` is in the predictor's units, with flat targets.
    """

    predictor: Predictor
    prior: Density
    data: Data
    pretrained: bool

    @classmethod
    def build(
        cls,
        module: nn.Module,
        data: Data,
        likelihood: Likelihood,
        prior: Prior,
        parameters: str | Sequence[str] = "all",
        pretrained: bool = False,
    ) -> "Model":
        network = Network(module, data.x, parameters)
        if (final := network.structure.final_operation) in likelihood.applies:
            raise InputError(
                f"The network ends in {final}, but the {likelihood.name} likelihood needs the raw "
                "outputs and applies its own link. Remove that last step."
            )
        y = likelihood.targets(data.y, network.output_shape).to(network.device)
        shape, y = tuple(y.shape[1:]), y.reshape(len(y), -1)
        units = Units()
        # A stated prior, or trained weights, refer to the user's own units.
        if isinstance(prior, Hierarchical) and not pretrained:
            real = y if isinstance(likelihood, Continuous) else None
            units = Units.standardising(network, data.x, real)
            if real is not None and units.targets is None:
                _require_reach(network, network.cast(units.inward(rows.take(data.x, slice(64)))), y)
        y = (units.targets.inward(y) if units.targets else y).to(network.dtype)
        if isinstance(likelihood, Continuous):
            unit = units.targets.scale if units.targets else y.new_ones(y.shape[1]).double()
            likelihood = likelihood.bound(y, unit)
        predictor = Predictor(network, likelihood, units, shape, data.columns)
        density = prior.bind(network.layout, network.weights)
        return cls(predictor, density, Data(network.cast(units.inward(data.x)), y), pretrained)

    @property
    def network(self) -> Network:
        return self.predictor.network

    @property
    def likelihood(self) -> Likelihood:
        return self.predictor.likelihood

    def steady(self, *, noise: bool = True) -> "Model":
        """The model to optimise: fixed prior scales and, with `noise`, a constant noise level."""
        likelihood = self.likelihood.steady() if noise else self.likelihood
        predictor = replace(self.predictor, likelihood=likelihood)
        prior, learned = self.prior.steady(), isinstance(self.prior, GroupDensity)
        if learned and isinstance(prior, NormalDensity) and not isinstance(likelihood, Continuous):
            # With no noise level to shrink, few rows would leave the best mode at zero.
            prior = NormalDensity(prior.precision * min(1, len(self.data) / 1000))
        return replace(self, predictor=predictor, prior=prior)

    def start(self, stack: int, generator: torch.Generator) -> Tensor:
        """States to begin from: the trained weights, or else independent random ones."""
        network = self.network
        if self.pretrained:
            weights = network.weights.repeat(stack, 1)
        else:
            weights = network.initialise(stack, generator)
            if isinstance(self.likelihood, Poisson):  # too far for the optimiser to walk
                log_rate = (self.data.y.mean(0) + 1e-3).log()
                for head, columns in network.routes().items():
                    if head.bias and head.bias in network.layout.slots:
                        weights[:, network.layout.slots[head.bias].span] += log_rate[columns]
        sample = self.data.spread(4096)
        f = network.forward_all(weights, sample.x)
        self.predictor.require_finite(f)
        h = self.likelihood.start(f, sample.y)
        if self.pretrained and isinstance(self.likelihood, Continuous):
            h += self.likelihood.level_shift(f, sample.y, h)
        return torch.cat([weights, h], 1)

    def gradient(self, states: Tensor, batch: Data | None = None) -> Tensor:
        """The gradient of the log joint; with a `batch`, an unbiased estimate of it."""
        return self._evaluate(states, batch, None)

    def log_joint(self, states: Tensor, batch: Data | None = None) -> tuple[Tensor, Tensor]:
        """``log p(y, state | X)`` in the model's units, ``(S,)`` in float64, and its gradient."""
        value = states.new_zeros(len(states), dtype=torch.float64)
        return value, self._evaluate(states, batch, value)

    def _evaluate(self, states: Tensor, batch: Data | None, value: Tensor | None) -> Tensor:
        network, likelihood = self.network, self.likelihood
        batch = self.data if batch is None else batch
        weights, h = states.tensor_split([network.size], 1)
        total = by_h = None
        for chunk in batch.chunks(network.rows_at_once(len(states))):
            f, pull = network.vjp(states, chunk.x)
            if value is None:
                by_f, part = likelihood.gradient(f, chunk.y, h)
            else:
                fit, by_f, part = likelihood.value_and_gradient(f, chunk.y, h)
                value += fit
            total = pull(by_f) if total is None else total.add_(pull(by_f))
            by_h = part if by_h is None else by_h + part
        assert total is not None
        assert by_h is not None
        factor = len(self.data) / len(batch)
        by_weights, by_hyper = (total if factor == 1 else total.mul_(factor)).tensor_split(
            [network.size], 1
        )
        self.prior.add_gradient(weights, by_weights)
        if h.shape[1]:
            torch.add(likelihood.prior_gradient(h), by_h, alpha=factor, out=by_hyper)
        if value is not None:
            value.mul_(factor).add_(self.prior.log_prob(weights) + likelihood.log_prior(h))
        return total


def _require_reach(network: Network, x: Inputs, y: Tensor) -> None:
    """Refuse targets that cannot be standardised, and lie beyond where training would get."""
    outputs = network.forward_all(network.weights[None], x)
    size, reach = (float(values.double().square().mean().sqrt()) for values in (y, outputs))
    if size > 20 * max(1, reach):
        raise InputError(
            f"y is of size {size:.3g}, and the untrained network's output of size {reach:.3g}. "
            "Standardise y, or end the network with a Linear layer, which can take on y's units."
        )
