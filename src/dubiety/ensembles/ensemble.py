"""Deep ensembles, anchored so that members need not agree where there are no data."""

import math
from dataclasses import astuple, dataclass, replace
from statistics import geometric_mean

from dubiety.inference import starts, training
from dubiety.inference.calibration import Calibration
from dubiety.inference.method import Method, Run
from dubiety.inference.samples import Samples
from dubiety.inference.search import AnchoredPrior, Search
from dubiety.inference.sharing import Share
from dubiety.model.joint import Model
from dubiety.model.priors.base import NormalDensity
from dubiety.runtime import budget, randomness
from dubiety.runtime.progress import Advance


@dataclass(frozen=True, kw_only=True)
class Ensemble(Method):
    """Several networks, trained together from independent starts (Lakshminarayanan et al. 2017).

    If `anchored`, each maximises ``log p(y | w, X) + log p(w - a)`` for its own draw ``a`` from
    the prior (Pearce et al. 2020), so weights that the data leave free keep the prior's spread.
    Otherwise ``a`` is zero: the plain ensemble. Held-out rows set the noise or temperature, and
    choose the weight of the automatic prior.

    Args:
        members: How many networks.
        anchored: Whether each has a centre of its own for the prior.
        epochs: The most passes over the rows.
        batch_size: The rows in one step.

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
        if not self.epochs:  # with no warm start to pay for, it has half as many again
            most = 1.5 * training.affordable_steps(model, run.effort, self.members, plan.batch_size)
            plan = replace(plan, steps=math.ceil(min(plan.steps, most)))
        with (
            run.progress("Training", plan.steps) as advance,
            Share.of(model, self.members, run.generator, fewest=2) as share,
        ):
            own = replace(run, generator=share.generator)
            posterior = self._train(share.model, share.count, plan, own, advance)
        posterior = replace(posterior, states=share.ranks.cat(posterior.states, 1))
        if share.ranks.size > 1:  # each has held out rows of its own
            factors = map(
                geometric_mean,
                zip(*share.ranks.gather(astuple(posterior.calibration)), strict=True),
            )
            posterior.notes = share.ranks.first(posterior.notes)
            posterior = posterior.calibrated(
                Calibration(*factors), "from each process's held-out rows"
            )
        kind = "anchored" if self._anchors(model) else "plain"
        notes = {"training": f"{self.members} {kind} members; up to {plan}"}
        return replace(posterior, notes=notes | posterior.notes)

    def _anchors(self, model: Model) -> bool:
        return self.anchored and isinstance(model.prior.for_warm_start(), NormalDensity)

    def _train(
        self, model: Model, count: int, plan: training.Plan, run: Run, advance: Advance
    ) -> Samples:
        start, prior = starts.dispersed(model, count, run.generator), model.prior.for_warm_start()
        rates, centred = training.rates_for(model, start), AnchoredPrior(prior)
        if model.pretrained:  # a nudge sets the members apart, and short steps keep what is known
            rates /= 5
            start += rates * randomness.normal(start, run.generator)
        if self.anchored and isinstance(prior, NormalDensity):
            centred = AnchoredPrior.drawn(prior, count, run.generator)
        return Search(model, centred, rates, plan, run, advance).modes(start)
