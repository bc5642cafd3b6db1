"""Monte Carlo dropout: one set of weights, made random by masks."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dubiety import data
from dubiety.data import Inputs
from dubiety.inference import training
from dubiety.inference.method import Method, Run
from dubiety.inference.posterior import Posterior
from dubiety.model.distributions.observation import Observation
from dubiety.model.joint import Model
from dubiety.model.predictive import Blocks
from dubiety.network import dropout
from dubiety.runtime import randomness
from dubiety.variational import concrete
from dubiety.variational.concrete import Columns
from dubiety.variational.posterior import Parametric
from dubiety.variational.schedule import TrainingPlan, stacks_cheaply


@dataclass(eq=False, repr=False, kw_only=True)
class ColumnDropout(Parametric):
    """`weights` ``(D,)`` whose input columns are dropped, with one of `rates` for each matrix."""

    weights: Tensor
    rates: dict[str, float]

    def _draw(self, n: int, generator: torch.Generator) -> Tensor:
        rates = self.weights.new_tensor(list(self.rates.values()))
        columns = Columns(self.predictor.network.layout, self.weights)
        return columns.draw(self.weights, rates, n, generator)


@dataclass(eq=False, repr=False, kw_only=True)
class NetworkDropout(Posterior):
    """One `state` ``(D + H,)``, run `draws` times with the network's own dropout on.

    A draw gives every row the same masks: all at once if `shared`, and otherwise one row at a
    time. The masks act on activations, so every draw of the weights is the same.
    """

    state: Tensor
    draws: int
    shared: bool
    seed: int = 0  # of the masks that a prediction mixes

    def _blocks(self, x: Inputs) -> Blocks:
        predictor, network = self.predictor, self.predictor.network
        levels = self.state[network.size :].expand(self.draws, -1)

        def make(rows: slice) -> Observation:
            generator = randomness.seeded(self.seed, network.device)
            return predictor.given(
                self._functions(data.take(x, rows), self.draws, generator), levels
            )

        row_bytes = 8 * self.draws * math.prod(network.output_shape)
        return Blocks(make, data.count(x), row_bytes, network.rows_forward)

    def _draw(self, n: int, generator: torch.Generator) -> Tensor:
        return self.state[: self.predictor.network.size].repeat(n, 1)

    def _functions(self, x: Inputs, n: int, generator: torch.Generator) -> Tensor:
        seeds = torch.randint(2**31, (n,), generator=generator, device=generator.device).tolist()
        return dropout.functions(self.predictor.network, self.state, x, seeds, self.shared)


# The work for a row beyond which a prediction takes fewer draws.
_EXPENSIVE = 1e8


@dataclass(frozen=True, kw_only=True)
class Dropout(Method):
    """Monte Carlo dropout (Gal and Ghahramani 2016): train with dropout, and predict with it on.

    A network's own dropout is used as it is, whether modules or functions, and BatchNorm stays in
    evaluation mode. A network with none gets Bernoulli masks on the input columns of its weight
    matrices, and each matrix's rate is learned (concrete dropout; Gal et al. 2017). A prediction
    mixes `draws` sets of masks.

    >>> net = torch.nn.Sequential(torch.nn.Linear(1, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
    >>> x = torch.linspace(-2, 2, 100)[:, None]
    >>> data = (x, x.abs() + torch.randn(100, 1) / 10)
    >>> posterior = dubiety.fit(net, data, "gaussian", method="dropout", effort="quick")
    >>> list(posterior.rates)
    ['0.weight', '2.weight']
    """

    name = "dropout"
    epochs: int | None = None
    batch_size: int | None = None
    draws: int | None = None

    def fit(self, model: Model, run: Run) -> Posterior:
        if dropout.has_dropout(model.network):
            return self._with_own(model, run)
        size, samples = model.network.size, 8 if stacks_cheaply(model) else 1
        schedule = TrainingPlan.for_model(model, run.effort, self.epochs, self.batch_size, samples)
        draws = self.draws or ColumnDropout.draws_for(model)
        state, rates = concrete.train(model, schedule, draws, run.generator, run.progress)
        names = [slot.name for slot in model.network.layout if len(slot.shape) > 1]
        learned = dict(zip(names, rates.tolist(), strict=True))
        shown = ", ".join(f"{name} {rate:.2g}" for name, rate in learned.items())
        return ColumnDropout(
            predictor=model.predictor,
            weights=state[:size],
            rates=learned,
            levels=state[size:].repeat(draws, 1),
            notes=schedule.notes() | {"dropout": f"on input columns, at learned rates: {shown}"},
        )

    def _with_own(self, model: Model, run: Run) -> NetworkDropout:
        network = model.network
        noisy = model.using(network=dropout.dropping(network))
        plan = training.Plan.for_model(model, run.effort, self.epochs, self.batch_size, least=2000)
        seed = randomness.next_seed(run.generator) + model.data.ranks.rank
        with (
            run.progress("Training", plan.steps) as advance,
            randomness.global_seed(seed, network.device),
        ):
            # Trained weights get their noise level without dropout, which predictions add again.
            trained = model if model.pretrained else noisy
            state = training.find_mode(trained, plan, run.generator, advance)[0]
        shared = dropout.can_share_masks(network, state)
        notes = {
            "training": "none: the weights were given" if model.pretrained else str(plan),
            "dropout": "the network's own"
            + ("" if shared else "; rows are predicted one at a time"),
        }
        return NetworkDropout(
            predictor=model.predictor,
            state=state,
            draws=self.draws or (64 if network.work_per_row < _EXPENSIVE else 16),
            shared=shared,
            notes=notes,
        )
