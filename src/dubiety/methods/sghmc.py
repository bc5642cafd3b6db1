"""Hamiltonian dynamics on minibatches."""

from dataclasses import dataclass

from dubiety.errors import InputError, require_positive
from dubiety.mcmc.stochastic import Underdamped
from dubiety.methods.base import Method, Run
from dubiety.model import Model
from dubiety.posteriors.chains import MarkovChains
from dubiety.sampling.minibatch import Minibatch
from dubiety.storage import storable


@storable
@dataclass(frozen=True, kw_only=True)
class SGHMC(Minibatch, Method):
    """Stochastic gradient Hamiltonian Monte Carlo (Chen, Fox and Guestrin 2014).

    It is `SGLD` with a momentum, which crosses long valleys sooner. Each step the momentum
    loses the share `friction`, and gains the noise that keeps its temperature at 1. The other
    options are as for `SGLD`.

    >>> x = torch.linspace(-1, 1, 100)[:, None]
    >>> noise, method = dubiety.likelihoods.Gaussian(std=1.0), SGHMC(epochs=500, batch_size=50)
    >>> posterior = dubiety.fit(torch.nn.Linear(1, 1), (x, 2 * x), noise, method=method)
    >>> round(posterior.sample_weights(1000)["bias"].std().item(), 1)  # 1 / sqrt(100)
    0.1
    """

    name = "sghmc"
    table_noise = "robust"
    friction: float = 0.1

    def check(self) -> None:
        super().check()
        require_positive("friction", self.friction)
        if self.friction > 1:
            raise InputError(f"friction is a share, so at most 1, not {self.friction}.")

    def fit(self, model: Model, run: Run) -> MarkovChains:
        return MarkovChains.of(model, self.sample(model, run, Underdamped(self.friction)))
