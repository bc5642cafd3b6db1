"""Monte Carlo dropout."""

from dataclasses import dataclass

from dubiety import optimize, randomness
from dubiety.methods.base import Method, Run
from dubiety.model import Model
from dubiety.network import dropout
from dubiety.posteriors import Posterior
from dubiety.posteriors.dropout import ColumnDropout, NetworkDropout
from dubiety.storage import storable
from dubiety.variational import concrete
from dubiety.variational.schedule import Schedule, stacks_cheaply

# The work for a row beyond which a prediction takes fewer draws.
_DEAR = 1e8


@storable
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
    table_hidden = (50,)
    table_noise = "heteroscedastic"
    epochs: int | None = None
    batch_size: int | None = None
    draws: int | None = None

    def fit(self, model: Model, run: Run) -> Posterior:
        if dropout.has_dropout(model.network):
            return self._with_own(model, run)
        size, samples = model.network.size, 8 if stacks_cheaply(model) else 1
        schedule = Schedule.for_model(model, run.effort, self.epochs, self.batch_size, samples)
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
        plan = optimize.Plan.for_model(model, run.effort, self.epochs, self.batch_size, least=2000)
        seed = randomness.next_seed(run.generator) + model.data.ranks.rank
        with (
            run.progress("Training", plan.steps) as advance,
            randomness.borrowed(seed, network.device),
        ):
            # Trained weights get their noise level without dropout, which predictions add again.
            trained = model if model.pretrained else noisy
            state = optimize.find_mode(trained, plan, run.generator, advance)[0]
        shared = dropout.can_share_masks(network, state)
        notes = {
            "training": "none: the weights were given" if model.pretrained else str(plan),
            "dropout": "the network's own"
            + ("" if shared else "; rows are predicted one at a time"),
        }
        return NetworkDropout(
            predictor=model.predictor,
            state=state,
            draws=self.draws or (64 if network.work_per_row < _DEAR else 16),
            shared=shared,
            notes=notes,
        )
