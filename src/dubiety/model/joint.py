"""The probabilistic model: a network, a likelihood and a prior, and their one log joint."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dubiety import data as rows
from dubiety.data import Data, Rows
from dubiety.model.likelihoods import Likelihood
from dubiety.model.likelihoods.base import weighted
from dubiety.model.predictor import Predictor
from dubiety.model.priors.base import Density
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

    def on_features(self) -> "Model":
        """The same model, of the network's `head` alone; the fixed layers then run only once."""
        network = self.network
        if (head := network.head) is None or (network.reference.norms and not self.pretrained):
            return self
        features = rows.derived(
            self.data,
            lambda batch: replace(batch, x=network.features(batch.x)),
            network.rows_forward,
        )
        return replace(
            self.using(network=head),
            data=features.mapped(lambda batch: batch.beside(head.cast(batch.x), head.device)),
        )

    @property
    def network(self) -> Network:
        return self.predictor.network

    @property
    def likelihood(self) -> Likelihood:
        return self.predictor.likelihood

    def using(self, **parts: Any) -> "Model":
        """This model with another `network` or `likelihood`."""
        return replace(self, predictor=replace(self.predictor, **parts))

    def gradient(self, states: Tensor, batch: Data | None = None) -> Tensor:
        """The gradient of the log joint; with a `batch`, an unbiased estimate of it.

        An estimate is this process's own, and is for the caller to make `Rows.pooled`.
        """
        return self._evaluate(states, batch, False)[0]

    def log_joint(self, states: Tensor, batch: Data | None = None) -> tuple[Tensor, Tensor]:
        """``log p(y, state | X)`` in the model's units, ``(S,)`` in float64, and its gradient."""
        gradient, value = self._evaluate(states, batch, True)
        return value, gradient

    def batch_factor(self, rows: int) -> float:
        """What turns a sum over so many random `rows` into an estimate of that over all."""
        return len(self.data) / rows

    def log_likelihood(self, f: Tensor, h: Tensor, batch: Data) -> Tensor:
        """That of all rows, ``(S,)`` in float64, as estimated from the outputs `f` for `batch`."""
        each = weighted(self.likelihood.log_prob(f, batch.y, h), batch.weight)
        return each.sum(1, dtype=torch.float64) * self.batch_factor(len(batch))

    def likelihood_gradient(self, f: Tensor, h: Tensor, batch: Data) -> tuple[Tensor, Tensor]:
        """The gradients of `log_likelihood`, with respect to `f` and to `h`."""
        by_f, by_h = self.likelihood.gradient(f, batch.y, h, batch.weight)
        factor = self.batch_factor(len(batch))
        return by_f * factor, by_h * factor

    @property
    def total_weight(self) -> float:
        """How many rows the data count as."""
        weight = self.data.sample.weight
        return len(self.data) * (1.0 if weight is None else float(weight.mean()))

    @property
    def log_jacobian(self) -> float:
        """What turns a log likelihood of all rows from the model's units to the user's."""
        targets = self.predictor.units.targets
        return -self.total_weight * float(targets.scale.log().sum()) if targets else 0.0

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
            return self._over(Data(*rows[:2], None, *rows[2:]) if rows else given, valued, states)  # type: ignore[arg-type, call-arg]

        return self.replayed(over, states, *(batch.tensors if batch else ()), key=valued)

    def _over(self, given: Rows, valued: bool, states: Tensor) -> tuple[Tensor, ...]:
        network, likelihood = self.network, self.likelihood
        weights, h = states.tensor_split([network.size], 1)
        total = by_h = None
        value, seen = states.new_zeros(len(states) * valued, dtype=torch.float64), 0
        for chunk in given.chunks(network.rows_at_once(len(states))):
            f, pull = network.vjp(states, chunk.x)
            if valued:
                fit, by_f, part = likelihood.value_and_gradient(f, chunk.y, h, chunk.weight)
                value += fit
            else:
                by_f, part = likelihood.gradient(f, chunk.y, h, chunk.weight)
            total = pull(by_f) if total is None else total.add_(pull(by_f))
            by_h, seen = part if by_h is None else by_h + part, seen + len(chunk)
        assert total is not None
        assert by_h is not None
        factor = self.batch_factor(seen)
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
