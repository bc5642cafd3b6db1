"""Black-box alpha-divergence minimisation."""

from dataclasses import dataclass, replace

from dubiety.errors import InputError, require_count
from dubiety.methods.base import Method, Run
from dubiety.model import Model
from dubiety.posteriors import Variational
from dubiety.storage import storable
from dubiety.variational import loop
from dubiety.variational.estimators import Sampled
from dubiety.variational.families import Factorised
from dubiety.variational.noise import Noise
from dubiety.variational.schedule import Training, stacks_cheaply


@storable
@dataclass(frozen=True)
class AlphaDivergence(Training, Method):
    """Independent normal weights, fitted by black-box alpha (Hernández-Lobato et al. 2016).

    In the form of Li and Gal (2017), it maximises
    ``sum_rows log E[p(y | w, x)**alpha] / alpha - KL(q || p)``, with `samples` draws for each
    expectation. At ``alpha=0`` that is `VI`. Towards 1 it scores the mixture's predictions rather
    than each draw's, and gives a wider posterior. `temperature` is as for `VI`.

    >>> x = torch.linspace(-1, 1, 100)[:, None]
    >>> method = dubiety.methods.AlphaDivergence(alpha=0.5, epochs=500)
    >>> data = (x, 2 * x + torch.randn(100, 1) / 10)
    >>> posterior = dubiety.fit(torch.nn.Linear(1, 1), data, "gaussian", method=method)
    >>> round(posterior.predict([[1.0]]).mean.item())
    2
    """

    name = "alpha"
    table_hidden = (50,)
    table_noise = "heteroscedastic"
    alpha: float = 0.5

    def check(self) -> None:
        super().check()
        if not (hasattr(self.alpha, "__float__") and 0 <= self.alpha <= 1):
            raise InputError(f"alpha must be a number from 0 to 1, not {self.alpha!r}.")
        if self.samples is not None:
            require_count("samples", self.samples, 2)  # with one, alpha has no effect

    def fit(self, model: Model, run: Run) -> Variational:
        schedule = self.schedule(model, run.effort)
        start = model.start(1, run.generator)[0]
        draws = self.samples or (8 if stacks_cheaply(model) else 4)
        schedule = replace(schedule, draws=draws, alpha=self.alpha)
        noise = Noise(start, run.generator)
        family = Factorised(Sampled(draws, noise), draws, noise)
        solution = loop.maximise(model, family, start, schedule, run.generator, run.progress)
        notes = {"family": str(family), "objective": f"alpha-divergence, alpha = {self.alpha:g}"}
        return Variational.of(model, solution, schedule, run.generator, notes)
