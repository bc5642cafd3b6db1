"""The Langevin method: Hamiltonian Monte Carlo with one leapfrog step."""

from dataclasses import dataclass

from dubiety.mcmc.hamiltonian import Metropolis
from dubiety.methods.base import Method, Run
from dubiety.model import Model
from dubiety.posteriors.chains import MarkovChains
from dubiety.sampling import exact
from dubiety.storage import storable


@storable
@dataclass(frozen=True, kw_only=True)
class MALA(Method):
    """The Metropolis-adjusted Langevin algorithm (Roberts and Tweedie 1996).

    It proposes ``w + e**2 / 2 * S grad log p(w | y) + N(0, e**2 S)``, and accepts or rejects.
    The step ``e`` and the matrix ``S`` are tuned for `warmup` steps; then `draws` are kept,
    `thinning` steps apart. It moves as a random walk does, so needs far more steps than `NUTS`.

    >>> x = torch.linspace(-1, 1, 100)[:, None]
    >>> noise, method = dubiety.likelihoods.Gaussian(std=1.0), MALA(warmup=200, thinning=1)
    >>> posterior = dubiety.fit(torch.nn.Linear(1, 1), (x, 2 * x), noise, method=method)
    >>> round(posterior.sample_weights(2000)["bias"].std().item(), 1)  # 1 / sqrt(100)
    0.1
    """

    name = "mala"
    chains: int = 4
    warmup: int | None = None
    draws: int | None = None
    thinning: int | None = None
    acceptance: float = 0.574  # the best in many dimensions (Roberts and Rosenthal 1998)

    def check(self) -> None:
        exact.check_trajectories(self.acceptance)

    def fit(self, model: Model, run: Run) -> MarkovChains:
        thinning = min(2 + model.network.size, exact.longest(model, run.effort) // 3)
        outcome = exact.sample(
            model,
            run,
            Metropolis(self.acceptance, 1),
            chains=self.chains,
            warmup=self.warmup,
            draws=self.draws,
            thinning=self.thinning or thinning,
        )
        return MarkovChains.of(model, outcome)
