"""Neal's Hamiltonian Monte Carlo, with nothing to set by hand."""

from dataclasses import dataclass

from dubiety.mcmc.hamiltonian import Metropolis
from dubiety.methods.base import Method, Run
from dubiety.model import Model
from dubiety.posteriors.chains import MarkovChains
from dubiety.sampling import exact
from dubiety.storage import storable


@storable
@dataclass(frozen=True, kw_only=True)
class HMC(exact.Trajectories, Method):
    """Leapfrog trajectories under ``H = -log p(w | y) + p' M^-1 p / 2`` (Neal 1995).

    The end of each is accepted with probability ``min(1, exp(-change in H))``. Warm-up tunes
    the step size, the mass matrix ``M`` and the trajectories' length, which is drawn afresh each
    time and stays within `max_steps`. The options are as for `NUTS`.

    >>> x = torch.linspace(-1, 1, 100)[:, None]
    >>> noise, method = dubiety.likelihoods.Gaussian(std=1.0), HMC(warmup=100, draws=200)
    >>> posterior = dubiety.fit(torch.nn.Linear(1, 1), (x, 2 * x), noise, method=method)
    >>> round(posterior.sample_weights(800)["bias"].std().item(), 1)  # 1 / sqrt(100)
    0.1
    """

    name = "hmc"

    def fit(self, model: Model, run: Run) -> MarkovChains:
        limit = self.max_steps or 2 * exact.longest(model, run.effort)  # the mean is half of it
        kernel = Metropolis(self.acceptance, min(8, limit), limit)
        return MarkovChains.of(model, self.sample(model, run, kernel))
