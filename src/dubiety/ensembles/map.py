"""The posterior's mode."""

from dataclasses import dataclass, replace

from dubiety.inference import starts, training
from dubiety.inference.method import Method, Run
from dubiety.inference.samples import Samples
from dubiety.inference.search import AnchoredPrior, Search
from dubiety.model.joint import Model
from dubiety.model.priors.hierarchical import GroupDensity


@dataclass(frozen=True, kw_only=True)
class MAP(Method):
    """Ordinary training: the one state that maximises ``log p(y | w, X) + log p(w)``.

    It has no epistemic uncertainty, so it is a baseline and a starting point. Under the automatic
    prior, held-out rows choose the prior's weight and set the noise or temperature. With
    ``pretrained=True`` the weights are the mode already, and only the noise is fitted.

    Args:
        epochs: The most passes over the rows.
        batch_size: The rows in one step.

    >>> net = torch.nn.Linear(1, 1)
    >>> x = torch.linspace(0, 1, 50)[:, None]
    >>> posterior = dubiety.fit(net, (x, 3 * x + torch.sin(40 * x) / 10), "gaussian", method="map")
    >>> round(posterior.predict(x[-1:]).mean.item(), 1)
    3.0
    """

    name = "map"
    reuses_features = False
    epochs: int | None = None
    batch_size: int | None = None

    def fit(self, model: Model, run: Run) -> Samples:
        batch_size = self.batch_size or (1024 if len(model.data) <= 1024 else None)
        plan = training.Plan.for_model(model, run.effort, self.epochs, batch_size, least=2000)
        state = starts.initial(model, 1, run.generator)
        with run.progress("Training", plan.steps) as advance:
            if isinstance(model.prior, GroupDensity) and not model.pretrained:
                prior = AnchoredPrior(model.prior.for_warm_start())
                rates = training.rates_for(model, state)
                posterior = Search(model, prior, rates, plan, run, advance).modes(state)
            else:
                state = training.warm_start(
                    model, state, plan, run.generator, advance, varying_noise=True
                )
                posterior = Samples(predictor=model.predictor, states=state[None])
        length = "none: the weights were given" if model.pretrained else f"up to {plan}"
        return replace(posterior, notes={"training": length} | posterior.notes)
