"""The probabilistic model: a network, a likelihood and a prior, and their one log joint."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from dubiety import data as rows
from dubiety.data import Data, Inputs, Rows
from dubiety.errors import InputError
from dubiety.model.distributions.observation import PADDING
from dubiety.model.likelihoods import Categorical, Continuous, Likelihood, Poisson
from dubiety.model.predictor import Predictor
from dubiety.model.priors import Hierarchical, Prior
from dubiety.model.priors.base import Density, NormalDensity
from dubiety.model.priors.hierarchical import GroupDensity
from dubiety.model.standardisation import Units
from dubiety.network import Network
from dubiety.runtime.cuda_graphs import Replayed


@dataclass(frozen=True)
class Model:
    """The joint density of data and a *state*: the weights, then the likelihood's hyperparameters.

    States come in stacks ``(S, D + H)``. `data` is in the predictor's units, with flat targets.
    """

    predictor: Predictor
    prior: Density
    data: Rows
    pretrained: bool

    @classmethod
    def build(
        cls,
        module: nn.Module,
        data: Rows,
        likelihood: Likelihood,
        prior: Prior,
        parameters: str | Sequence[str] = "all",
        pretrained: bool = False,
    ) -> "Model":
        sample = data.sample
        network = Network(module, sample.x, parameters)
        if (final := network.structure.final_operation) in likelihood.applies:
            raise InputError(
                f"The network ends in {final}, but the {likelihood.name} likelihood needs the raw "
                "outputs and applies its own link. Remove that last step."
            )
        if isinstance(data, rows.Shards) and network.reference.norms and not pretrained:
            data.require_alike("BatchNorm sees only one process's at a time")
        likelihood = likelihood.arranged(sample.y, network.output_shape, final)
        y = likelihood.targets(sample.y, network.output_shape).to(network.device)
        shape, y = tuple(y.shape[1:]), y.reshape(len(y), -1)
        if isinstance(likelihood, Categorical):
            _require_shifted(network, sample)
        units = Units()
        # A stated prior, or trained weights, refer to the user's own units.
        if isinstance(prior, Hierarchical) and not pretrained:
            real = y if isinstance(likelihood, Continuous) else None
            units = Units.standardising(network, sample.x, real)
            if real is not None and units.targets is None:
                _require_reach(network, network.cast(units.inward(sample[:64].x)), y)
        if isinstance(likelihood, Continuous):
            y = (units.targets.inward(y) if units.targets else y).to(network.dtype)
            unit = units.targets.scale if units.targets else y.new_ones(y.shape[1]).double()
            likelihood = likelihood.bound(y, unit)
        predictor = Predictor(network, likelihood, units, shape, sample.columns)
        density = prior.bind(network.layout, network.weights)
        return cls(predictor, density, data.mapped(predictor.inward), pretrained)

    def on_features(self) -> "Model":
        """The same model, of the network's `head` alone; the fixed layers then run only once."""
        network = self.network
        if (head := network.head) is None or (network.reference.norms and not self.pretrained):
            return self
        features = rows.derived(
            self.data, lambda batch: Data(network.features(batch.x), batch.y), network.rows_forward
        )
        return replace(
            self.using(network=head),
            data=features.mapped(lambda batch: Data(head.cast(batch.x), batch.y.to(head.device))),
        )

    @property
    def network(self) -> Network:
        return self.predictor.network

    @property
    def likelihood(self) -> Likelihood:
        return self.predictor.likelihood

    @property
    def prior_weight(self) -> float:
        """Below 1 where rows are so few that the automatic prior would flatten a network."""
        return min(1.0, len(self.data) / 1000)

    def using(self, **parts: Any) -> "Model":
        """This model with another `network` or `likelihood`."""
        return replace(self, predictor=replace(self.predictor, **parts))

    def for_warm_start(self, *, noise: bool = True) -> "Model":
        """The model to optimise: fixed prior scales and, with `noise`, a constant noise level."""
        likelihood = self.likelihood.for_warm_start() if noise else self.likelihood
        prior, learned = self.prior.for_warm_start(), isinstance(self.prior, GroupDensity)
        if learned and isinstance(prior, NormalDensity) and not isinstance(likelihood, Continuous):
            # With no noise level to shrink, few rows would leave the best mode at zero.
            prior = NormalDensity(prior.precision * self.prior_weight)
        return replace(self.using(likelihood=likelihood), prior=prior)

    def start(self, stack: int, generator: torch.Generator) -> Tensor:
        """States to begin from: the trained weights, or else independent random ones."""
        network = self.network
        if self.pretrained:
            weights = network.weights.repeat(stack, 1)
        else:
            weights = network.initialise(stack, generator)
            if isinstance(self.likelihood, Poisson):  # too far for the optimiser to walk
                log_rate = (self.data.sample.y.mean(0) + 1e-3).log()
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
        """The gradient of the log joint; with a `batch`, an unbiased estimate of it.

        An estimate is this process's own, and is for the caller to make `Rows.pooled`.
        """
        return self._evaluate(states, batch, False)[0]

    def log_joint(self, states: Tensor, batch: Data | None = None) -> tuple[Tensor, Tensor]:
        """``log p(y, state | X)`` in the model's units, ``(S,)`` in float64, and its gradient."""
        gradient, value = self._evaluate(states, batch, True)
        return value, gradient

    @cached_property
    def replayed(self) -> Replayed | None:
        """The CUDA graphs of this model, if its passes can be recorded."""
        held = isinstance(self.data, Data) and isinstance(self.data.x, Tensor)
        return Replayed() if held and self.likelihood.pure and self.network.replayable else None

    def _evaluate(self, states: Tensor, batch: Data | None, valued: bool) -> tuple[Tensor, ...]:
        given = self.data if batch is None else batch
        if not self.replayed:
            return tuple(map(given.pooled, self._over(given, valued, states)))

        def over(states: Tensor, *rows: Tensor) -> tuple[Tensor, ...]:
            return self._over(Data(rows[0], rows[1]) if rows else given, valued, states)

        return self.replayed(over, states, *(batch.tensors if batch else ()), key=valued)

    def _over(self, given: Rows, valued: bool, states: Tensor) -> tuple[Tensor, ...]:
        network, likelihood = self.network, self.likelihood
        weights, h = states.tensor_split([network.size], 1)
        total = by_h = None
        value, seen = states.new_zeros(len(states) * valued, dtype=torch.float64), 0
        for chunk in given.chunks(network.rows_at_once(len(states))):
            f, pull = network.vjp(states, chunk.x)
            if valued:
                fit, by_f, part = likelihood.value_and_gradient(f, chunk.y, h)
                value += fit
            else:
                by_f, part = likelihood.gradient(f, chunk.y, h)
            total = pull(by_f) if total is None else total.add_(pull(by_f))
            by_h, seen = part if by_h is None else by_h + part, seen + len(chunk)
        assert total is not None
        assert by_h is not None
        factor = len(self.data) / seen
        by_weights, by_hyper = (total if factor == 1 else total.mul_(factor)).tensor_split(
            [network.size], 1
        )
        self.prior.add_gradient(weights, by_weights)
        if h.shape[1]:
            torch.add(likelihood.prior_gradient(h), by_h, alpha=factor, out=by_hyper)
        if not valued:
            return (total,)
        return total, value.mul_(factor).add_(
            self.prior.log_prob(weights) + likelihood.log_prior(h)
        )


def _require_shifted(network: Network, data: Data) -> None:
    """Refuse a Hugging Face language model's labels, which it would have shifted itself."""
    ids = data.x.get("input_ids") if isinstance(data.x, dict) else data.x
    config = getattr(network.reference.module, "config", None)
    generates = hasattr(network.reference.module, "generate")
    if not generates or config is None or not isinstance(ids, Tensor):
        return
    if getattr(config, "is_encoder_decoder", False):
        if not (
            isinstance(data.x, dict) and any(key.startswith("decoder_input") for key in data.x)
        ):
            raise InputError(
                "X needs decoder_input_ids, since the network is not shown the labels. Use "
                "model.prepare_decoder_input_ids_from_labels(labels)."
            )
        return
    if ids.shape == data.y.shape and ((ids == data.y) | (data.y == PADDING)).all():
        raise InputError(
            "The labels repeat input_ids, but each must be the token that its position predicts. "
            f"Move them one place to the left, and end each row with {PADDING}."
        )


def _require_reach(network: Network, x: Inputs, y: Tensor) -> None:
    """Refuse targets that cannot be standardised, and lie beyond where training would get."""
    outputs = network.forward_all(network.weights[None], x)
    size, reach = (float(values.double().square().mean().sqrt()) for values in (y, outputs))
    if size > 20 * max(1, reach):
        raise InputError(
            f"y is of size {size:.3g}, and the untrained network's output of size {reach:.3g}. "
            "Standardise y, or end the network with a Linear layer, which can take on y's units."
        )
