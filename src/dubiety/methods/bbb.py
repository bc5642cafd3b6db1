"""Bayes by Backprop."""

from dataclasses import dataclass, replace

from torch import Tensor

from dubiety.methods.base import Method, Run
from dubiety.model import Model
from dubiety.posteriors import Variational
from dubiety.priors.hierarchical import GroupDensity
from dubiety.priors.mixture import MixtureDensity
from dubiety.storage import storable
from dubiety.variational import loop
from dubiety.variational.estimators import Sampled
from dubiety.variational.families import Factorised
from dubiety.variational.noise import Noise
from dubiety.variational.schedule import Training, magnitudes

# The automatic mixture's first scales, as multiples of a tensor's natural size.
_WIDE, _NARROW = 1.4, 0.14


@storable
@dataclass(frozen=True, kw_only=True)
class BayesByBackprop(Training, Method):
    """Independent normal weights under a scale-mixture prior (Blundell et al. 2015).

    It maximises ``E[log p(y | w) + log p(w) - log q(w)]`` by reparameterised draws, `samples` of
    them a step. In place of the automatic prior, each tensor gets a mixture whose components are
    learned; ``prior=dubiety.priors.ScaleMixture(...)`` states one instead. The narrow component
    gathers the weights that are not needed, so the posterior prunes well. `temperature` is as
    for `VI`.

    >>> net = torch.nn.Linear(4, 1)
    >>> x = torch.randn(200, 4)
    >>> posterior = dubiety.fit(net, (x, x[:, 2] + torch.randn(200) / 10), "gaussian", method="bbb")
    >>> posterior.prune(0.75).sample_weights(1)["weight"].round().flatten().abs()
    tensor([0., 0., 1., 0.])
    """

    name = "bbb"
    table_hidden = (50,)
    table_noise = "robust"

    def fit(self, model: Model, run: Run) -> Variational:
        start, notes = model.start(1, run.generator)[0], {}
        if isinstance(model.prior, GroupDensity):
            model = replace(model, prior=_automatic_mixture(model, start))
            notes["prior"] = "a scale mixture for each tensor, with learned components"
        schedule = self.schedule(model, run.effort)
        draws, noise = schedule.draws, Noise(start, run.generator)
        family = Factorised(Sampled(draws, noise), draws, noise)
        solution = loop.maximise(model, family, start, schedule, run.generator, run.progress)
        return Variational.of(
            model, solution, schedule, run.generator, notes | {"family": str(family)}
        )


def _automatic_mixture(model: Model, start: Tensor) -> MixtureDensity:
    layout, sizes, parts = model.network.layout, magnitudes(model, start), {}
    for slot in layout:
        unit = float(sizes[slot.span.start]) if model.pretrained else slot.fan_in**-0.5
        parts[slot.name] = (0.5, _WIDE * unit, _NARROW * unit)
    return MixtureDensity(layout, parts, start.new_empty(0), learn=True)
