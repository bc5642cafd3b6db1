"""Langevin dynamics on minibatches."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from dubiety.errors import InputError, require_positive
from dubiety.mcmc.stochastic import Langevin, Schedule
from dubiety.methods.base import Method, Run
from dubiety.model import Model
from dubiety.posteriors.chains import MarkovChains
from dubiety.sampling.minibatch import Minibatch
from dubiety.storage import storable


@storable
@dataclass(frozen=True, kw_only=True)
class SGLD(Minibatch, Method):
    """Stochastic gradient Langevin dynamics (Welling and Teh 2011).

    For a batch of ``M`` of the ``N`` rows, a step of size ``e`` is

        w += e / 2 * P (grad log p(w) + N / M * sum of grad log p(y_i | x_i, w)) + N(0, e P).

    Several `chains` start from separately trained modes. In `warmup` steps each chooses its
    largest `step_size` and, if `preconditioned`, the matrix ``P``. Over the next `epochs` the
    step falls to zero and restarts, `cycles` times, and `draws` are kept where it is small.
    With `decay` it is ``step_size * (1 + t / offset) ** -decay`` instead.

    >>> x = torch.linspace(-1, 1, 100)[:, None]
    >>> noise, method = dubiety.likelihoods.Gaussian(std=1.0), SGLD(epochs=500, batch_size=50)
    >>> posterior = dubiety.fit(torch.nn.Linear(1, 1), (x, 2 * x), noise, method=method)
    >>> round(posterior.sample_weights(1000)["bias"].std().item(), 1)  # 1 / sqrt(100)
    0.1
    """

    name = "sgld"
    table_noise = "robust"
    decay: float | None = None
    offset: float = 100.0

    def check(self) -> None:
        super().check()
        require_positive("offset", self.offset)
        if self.decay is not None:
            require_positive("decay", self.decay, above=-1)
            if not 0 <= self.decay <= 1 or self.cycles is not None:
                raise InputError("decay must lie between 0 and 1, and cannot go with cycles.")

    @classmethod
    def welling_teh(cls, a: float, b: float, gamma: float = 0.55, **options: Any) -> Self:
        """The paper's algorithm: no preconditioner, and steps of ``a * (b + t) ** -gamma``."""
        require_positive("a", a)
        require_positive("b", b)
        return cls(step_size=a * b**-gamma, offset=b, decay=gamma, preconditioned=False, **options)

    def fit(self, model: Model, run: Run) -> MarkovChains:
        decaying = None
        if self.decay is not None:
            decaying = partial(Schedule.polynomial, offset=self.offset, decay=self.decay)
        return MarkovChains.of(model, self.sample(model, run, Langevin(), decaying))
