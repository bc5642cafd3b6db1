"""Hamiltonian Monte Carlo that finds each trajectory's length by itself."""

from dataclasses import dataclass

from dubiety.mcmc.no_u_turn import NoUTurn
from dubiety.methods.base import Method, Run
from dubiety.model import Model
from dubiety.posteriors.chains import MarkovChains
from dubiety.sampling import exact
from dubiety.storage import storable


@storable
@dataclass(frozen=True, kw_only=True)
class NUTS(exact.Trajectories, Method):
    """The No-U-Turn sampler (Hoffman and Gelman 2014): the reference for small models.

    Each of the `chains` tunes its step size and mass matrix for `warmup` trajectories, and then
    keeps `draws`. A trajectory runs until it turns back, or for `max_steps`. A higher
    `acceptance` gives smaller steps. It warns unless the chains agree.

    >>> x = torch.linspace(-1, 1, 100)[:, None]
    >>> noise, method = dubiety.likelihoods.Gaussian(std=1.0), NUTS(warmup=60, draws=150)
    >>> posterior = dubiety.fit(torch.nn.Linear(1, 1), (x, 2 * x), noise, method=method)
    >>> round(posterior.sample_weights(600)["bias"].std().item(), 1)  # 1 / sqrt(100)
    0.1
    """

    name = "nuts"

    def fit(self, model: Model, run: Run) -> MarkovChains:
        kernel = NoUTurn(self.acceptance, self.max_steps or exact.longest(model, run.effort))
        return MarkovChains.of(model, self.sample(model, run, kernel))
