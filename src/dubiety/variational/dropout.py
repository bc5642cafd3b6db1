"""Monte Carlo dropout: one set of weights, made random by masks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dubiety.data import Inputs
from dubiety.errors import InputError
from dubiety.inference import training
from dubiety.inference.method import Method, Run
from dubiety.inference.module import Components
from dubiety.inference.posterior import Posterior
from dubiety.model.joint import Model
from dubiety.model.predictive import Blocks
from dubiety.network import dropout
from dubiety.network.standalone import AtMasks
from dubiety.runtime import randomness
from dubiety.variational import annealing, concrete
from dubiety.variational.schedule import Training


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
        return self._mixture(x, self.draws)

    def _draws_at(self, x: Inputs) -> tuple[Tensor, Tensor]:
        network = self.predictor.network
        f = self._functions(x, self.draws, randomness.seeded(self.seed, network.device))
        return f, self.state[network.size :].expand(self.draws, -1)

    def _components(self) -> Components:
        network = self.predictor.network
        seeds = _seeds(self.draws, randomness.seeded(self.seed, network.device))
        masks = dropout.masks(network, self.state, seeds) if self.shared else {}
        if masks:
            outputs, (f, h) = AtMasks(network, self.state, masks), self._draws_at(network.example)
            if (outputs(network.example) - f).norm() <= 0.01 * (f - f.mean(0)).norm():
                return self._mixing(outputs, h)
        raise self._not_a_module(
            "the network draws masks of its own, or within a recurrent layer, and only those of "
            "torch's dropout functions can be stored"
        )

    def _draw(self, n: int, generator: torch.Generator) -> Tensor:
        return self.state[: self.predictor.network.size].repeat(n, 1)

    def _functions(self, x: Inputs, n: int, generator: torch.Generator) -> Tensor:
        seeds = _seeds(n, generator)
        return dropout.functions(self.predictor.network, self.state, x, seeds, self.shared)


def _seeds(n: int, generator: torch.Generator) -> list[int]:
    return torch.randint(2**31, (n,), generator=generator, device=generator.device).tolist()


# The work for a row beyond which a prediction takes fewer draws.
_EXPENSIVE = 1e8


@dataclass(frozen=True, kw_only=True)
class Dropout(Method):
    """Monte Carlo dropout (Gal and Ghahramani 2016): train with dropout, and predict with it on.

    A network's own dropout is used as it is, whether modules or functions, and BatchNorm stays in
    evaluation mode. A network with none gets Bernoulli masks on the input columns of its weight
    matrices, and each matrix's rate is learned (concrete dropout; Gal et al. 2017).

    Args:
        epochs: Passes over the rows. By default they follow from the rows and `effort`.
        batch_size: Rows in a step.
        draws: The sets of masks that a prediction mixes.
        temperature: For learned rates, the weight of the prior against the data. Rates rise
            with it. By default it is the one that best predicts held-out rows.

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
    temperature: float | None = None

    def check(self) -> None:
        Training(temperature=self.temperature).check()

    def most_hidden_layers(self, rows: int) -> int:
        return 1  # deeper, its noise among the rows is nearly as large as far from them

    def fit(self, model: Model, run: Run) -> Posterior:
        if dropout.has_dropout(model.network):
            return self._with_own(model, run)
        schedule = Training(
            epochs=self.epochs,
            batch_size=self.batch_size,
            samples=8 if model.network.is_compiled else 1,
            temperature=self.temperature,
        ).schedule(model, run.effort)
        draws = self.draws or concrete.ColumnDropout.draws_for(model)
        ascent = concrete.Ascent(model, schedule.draws, draws, run.generator)
        annealed = annealing.anneal(ascent, model, schedule, run)
        posterior = annealed.describe(ascent.posterior(model, annealed.state, draws))
        shown = ", ".join(f"{name} {rate:.2g}" for name, rate in posterior.rates.items())
        posterior.notes["dropout"] = f"on input columns, at learned rates: {shown}"
        return posterior

    def _with_own(self, model: Model, run: Run) -> NetworkDropout:
        if self.temperature is not None:
            raise InputError(
                "temperature sets learned rates, and this network has its own dropout."
            )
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
