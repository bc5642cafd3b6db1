"""The default method: an ensemble of short microcanonical chains."""

import math
from dataclasses import dataclass

from torch import Tensor

from dubiety import optimize
from dubiety.errors import require_positive
from dubiety.likelihoods import Continuous
from dubiety.mcmc import microcanonical
from dubiety.mcmc.microcanonical import STEPS
from dubiety.methods.base import Method, Run
from dubiety.model import Model
from dubiety.posteriors.chains import MarkovChains
from dubiety.sampling import driver, starts
from dubiety.sampling.diagnostics import Diagnostics
from dubiety.sampling.sharing import Share
from dubiety.storage import storable


@storable
@dataclass(frozen=True, kw_only=True)
class MCLMC(Method):
    """Microcanonical Langevin Monte Carlo (Robnik et al. 2023), from optimised starting points.

    Each chain is trained by Adam from its own random start (Sommer et al. 2025), tunes itself
    for `warmup` steps, and then, with the tuning frozen, keeps `draws` states `thinning` steps
    apart. A step uses every row. On a network each chain stays near its own mode, so the result
    is an ensemble of local posteriors. `tolerance` is the variance of the energy error per
    dimension: smaller is less biased, and slower.

    >>> x = torch.linspace(-1, 1, 100)[:, None]
    >>> noise = dubiety.likelihoods.Gaussian(std=1.0)
    >>> posterior = dubiety.fit(torch.nn.Linear(1, 1), (x, 2 * x), noise, method="mclmc")
    >>> round(posterior.sample_weights(1000)["bias"].std().item(), 1)  # 1 / sqrt(100)
    0.1
    """

    name = "mclmc"
    table_noise = "robust"
    chains: int = 6
    warmup: int | None = None
    draws: int | None = None
    thinning: int | None = None
    tolerance: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tolerance is not None:
            require_positive("tolerance", self.tolerance)

    def fit(self, model: Model, run: Run) -> MarkovChains:
        size = model.network.size
        # Dear steps are fewer. A small model can be sampled nearly exactly, and is.
        length = run.effort * min(3400, max(400, 7.5e6 / math.sqrt(size * len(model.data))))
        if size > len(model.data):  # the warm start then overfits, and takes this long to forget
            length = max(length, 800)
        warmup = STEPS * math.ceil((self.warmup or length / 2) / STEPS)
        usual = math.ceil(min(2400, max(160, 16_000 / size)) / self.chains)
        draws = driver.draws_within_budget(model, self.chains, self.draws, usual)
        thinning = STEPS * max(1, round((self.thinning or length / 2 / draws) / STEPS))
        plan = optimize.Plan.for_model(model, run.effort)
        with (
            run.progress("Sampling", plan.steps + warmup + draws * thinning) as advance,
            Share.of(model, self.chains, run.generator) as share,
        ):
            chains = microcanonical.sample(
                share.model,
                starts.trained(share.model, share.count, plan, share.generator, advance),
                warmup=warmup,
                draws=draws,
                thinning=thinning,
                tolerance=self.tolerance or min(6e-3, max(1e-4, 4e-6 * size)),
                generator=share.generator,
                advance=advance,
            )
        chains = share.chains(chains)
        notes = {
            "warm start": str(plan),
            "sampling": f"{self.chains} local chains; each took {warmup:,} tuning steps, then "
            f"{draws:,} draws {thinning:,} steps apart",
        }
        diagnostics = Diagnostics.of(model, chains, local=True)  # before the noise is pooled
        notes["diagnostics"] = diagnostics.verdict
        return MarkovChains(
            predictor=model.predictor,
            states=_with_pooled_noise(model, chains.draws),
            notes=notes,
            results={"diagnostics": diagnostics},
        )


def _with_pooled_noise(model: Model, draws: Tensor) -> Tensor:
    """Take out of the noise what the chains' disagreement already counts.

    A chain that fits the training rows imperfectly calls its own error noise, and pooling counts
    that error again as epistemic. So the noise level moves as it would if every chain had the
    pooled mean. Where the chains agree on the training rows, nothing changes.
    """
    likelihood, size = model.likelihood, model.network.size
    if not isinstance(likelihood, Continuous) or likelihood.fixed_scale is not None:
        return draws
    sample = model.data.spread(1024)
    states = draws[:: math.ceil(len(draws) / 16)]
    h, f = states.flatten(0, 1)[:, size:], model.network.forward_all(states.flatten(0, 1), sample.x)
    separate = likelihood.level_shift(f, sample.y, h)
    means = f.unflatten(0, states.shape[:2])[..., : sample.y.shape[1]]
    means += means.mean((0, 1)) - means.mean(0)
    draws[..., size:] += (likelihood.level_shift(f, sample.y, h) - separate).clamp(max=0)
    return draws
