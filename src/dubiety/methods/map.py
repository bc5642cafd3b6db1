"""The posterior's mode."""

from dataclasses import dataclass

from dubiety import optimize
from dubiety.methods.base import Method, Run
from dubiety.model import Model
from dubiety.posteriors import Samples
from dubiety.storage import storable


@storable
@dataclass(frozen=True, kw_only=True)
class MAP(Method):
    """Ordinary training: the one state that maximises ``log p(y | w, X) + log p(w)``.

    It has no epistemic uncertainty, and its noise level comes from the training residuals, so
    it is a baseline and a starting point. A hierarchical prior keeps its initial scales. With
    ``pretrained=True`` the weights are the mode already, and only the noise is fitted.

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
        plan = optimize.Plan.for_model(model, run.effort, self.epochs, batch_size, least=2000)
        with run.progress("Training", plan.steps) as advance:
            state = optimize.find_mode(model, plan, run.generator, advance)
        notes = {"training": "none: the weights were given" if model.pretrained else str(plan)}
        return Samples(predictor=model.predictor, states=state[None], notes=notes)
