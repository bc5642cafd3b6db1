"""The posterior's mode."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dubiety.data import Data
from dubiety.inference import training
from dubiety.inference.method import Method, Run
from dubiety.inference.samples import Samples
from dubiety.model.joint import Model
from dubiety.model.likelihoods import Continuous
from dubiety.model.priors.hierarchical import GroupDensity


@dataclass(frozen=True, kw_only=True)
class MAP(Method):
    """Ordinary training: the one state that maximises ``log p(y | w, X) + log p(w)``.

    It has no epistemic uncertainty, so it is a baseline and a starting point. A hierarchical
    prior keeps its initial scales. Under it, a network that is large enough to overfit takes its
    noise level from the errors of a twin, on rows that the twin was not trained on. With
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
        state, data, size = self.mode(model, run), model.data, model.network.size
        notes = {
            "training": "none: the weights were given"
            if model.pretrained
            else str(self._plan(model, run))
        }
        learns = isinstance(model.likelihood, Continuous) and model.likelihood.fixed_scale is None
        free = isinstance(model.prior, GroupDensity) and not model.pretrained
        if learns and free and isinstance(data, Data) and 10 <= len(data) < 5 * size:
            statistics = model.network.reference.statistics.copy()
            state[:, size:] += self._understatement(model, data, state, run).clamp(min=0)
            model.network.reference.statistics |= statistics
            notes["noise"] = "from a twin's errors on a fifth of the rows, which it never saw"
        return Samples(predictor=model.predictor, states=state[None], notes=notes)

    def mode(self, model: Model, run: Run) -> Tensor:
        """The state ``(1, D + H)``."""
        plan = self._plan(model, run)
        with run.progress("Training", plan.steps) as advance:
            return training.find_mode(model, plan, run.generator, advance)

    def _plan(self, model: Model, run: Run) -> training.Plan:
        batch_size = self.batch_size or (1024 if len(model.data) <= 1024 else None)
        return training.Plan.for_model(model, run.effort, self.epochs, batch_size, least=2000)

    def _understatement(self, model: Model, data: Data, state: Tensor, run: Run) -> Tensor:
        """How far the log noise levels of `state` lie below those that unseen rows call for."""
        network, likelihood = model.network, model.likelihood
        assert isinstance(likelihood, Continuous)
        order = torch.randperm(len(data), generator=run.generator, device=network.device)
        held, seen = (data[rows] for rows in order.tensor_split([len(data) // 5]))
        f = network.forward_all(self.mode(replace(model, data=seen), run), held.x)
        h = likelihood.start(f, held.y)
        gap = h + likelihood.level_shift(f, held.y, h) - state[:, network.size :]
        gap[:, gap.shape[1] - likelihood.learns_tails :] = 0
        return gap
