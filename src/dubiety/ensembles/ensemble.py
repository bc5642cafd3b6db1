"""Deep ensembles, anchored so that members need not agree where there are no data."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dubiety.ensembles import members
from dubiety.inference import starts, training
from dubiety.inference.method import Method, Run
from dubiety.inference.samples import Samples
from dubiety.inference.sharing import Share
from dubiety.model.joint import Model
from dubiety.model.priors.base import Density, NormalDensity
from dubiety.model.priors.hierarchical import GroupDensity
from dubiety.runtime import budget, randomness
from dubiety.runtime.progress import Advance


@dataclass(frozen=True, kw_only=True)
class Ensemble(Method):
    """Several networks, trained together from independent starts (Lakshminarayanan et al. 2017).

    If `anchored`, each maximises ``log p(y | w, X) + log p(w - a)`` for its own draw ``a`` from
    the prior (Pearce et al. 2020), so weights that the data leave free keep the prior's spread.
    Otherwise ``a`` is zero: the plain ensemble. Each member leaves out a tenth of the rows, which
    set the noise level and pick the best moment of the `epochs`.

    >>> net = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
    >>> x = torch.linspace(-2, 2, 100)[:, None]
    >>> data = (x, x.sin() + (90 * x).sin() / 10)
    >>> posterior = dubiety.fit(net, data, "gaussian", method=Ensemble(members=6))
    >>> near, far = posterior.predict([[0.0], [9.0]]).epistemic_std
    >>> bool(far > 5 * near)
    True
    """

    name = "ensemble"
    members: int = 10
    anchored: bool = True
    epochs: int | None = None
    batch_size: int | None = None

    def fit(self, model: Model, run: Run) -> Samples:
        size = model.network.size
        budget.require(
            8 * self.members * size * model.network.dtype.itemsize,
            f"Training {self.members} members of {size:,} weights",
            "Use fewer members, or parameters='last_layer'.",
        )
        plan = training.Plan.for_model(model, run.effort, self.epochs, self.batch_size, least=2000)
        with run.progress("Training", plan.steps) as advance:
            # Members come in pairs.
            with Share.of(model, self.members, run.generator, fewest=2) as share:
                states, prior = self._train(
                    share.model, share.count, plan, share.generator, advance
                )
            states = share.ranks.cat(states)
        kind = "anchored" if isinstance(prior, members.Anchored) else "plain"
        notes = {"training": f"{self.members} {kind} members; up to {plan}"}
        return Samples(predictor=model.predictor, states=states[None], notes=notes)

    def _train(
        self,
        model: Model,
        count: int,
        plan: training.Plan,
        generator: torch.Generator,
        advance: Advance,
    ) -> tuple[Tensor, Density]:
        """`count` members, and the prior that they had."""
        start, prior = starts.dispersed(model, count, generator), model.prior.for_warm_start()
        rates = training.rates_for(model, start)
        if model.pretrained:  # a nudge sets the members apart, and short steps keep what is known
            rates /= 5
            start += rates * randomness.normal(start, generator)
        if self.anchored and isinstance(prior, NormalDensity):
            spread = prior.precision.rsqrt().nan_to_num(posinf=0)  # a flat prior pulls nowhere
            anchors = spread * randomness.normal(spread, generator, count)
            prior = members.Anchored(prior, anchors, spread.new_ones(()))
        elif isinstance(prior, NormalDensity) and isinstance(model.prior, GroupDensity):
            # With few rows and honest noise, the mode of a deep network is zero.
            prior = NormalDensity(prior.precision * model.prior_weight**2)
        return members.train(model, prior, start, rates, plan, generator, advance), prior
