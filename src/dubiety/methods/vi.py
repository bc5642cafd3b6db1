"""Variational inference with a normal family."""

from dataclasses import KW_ONLY, dataclass, replace

from dubiety.errors import InputError, require_count
from dubiety.methods.base import Method, Run
from dubiety.model import Model
from dubiety.network.local import Local
from dubiety.posteriors import Variational
from dubiety.storage import storable
from dubiety.variational import loop
from dubiety.variational.estimators import Analytic, Estimator, Graves, LocallySampled, Sampled
from dubiety.variational.families import Correlated, Factorised, Family
from dubiety.variational.noise import Noise
from dubiety.variational.objectives import GammaNoise
from dubiety.variational.schedule import Training, stacks_cheaply

_CHOICES = {
    "covariance": ("diagonal", "lowrank", "full"),
    "estimator": ("auto", "weights", "local", "graves", "analytic"),
}
# Beyond this many weights, matrix products dominate a step, and local noise doubles them.
_LOCAL_WEIGHTS = 150_000


@storable
@dataclass(frozen=True)
class VI(Training, Method):
    """The normal ``q`` that maximises ``E[log p(y | w, X)] - KL(q || p)``, a bound on the evidence.

    Args:
        covariance: ``"diagonal"`` (Hinton and van Camp 1993; Graves 2011), ``"full"`` (Barber and
            Bishop 1998) or ``"lowrank"``: a diagonal plus `rank` columns. Under the automatic prior
            the weights' precisions have free-form Gamma factors; with the last two, so has the
            precision of gaussian noise.
        estimator: For a diagonal covariance, how gradients are found: from draws of the
            ``"weights"``, by ``"local"`` reparameterisation, as ``"graves"`` did, or from
            ``"analytic"`` moments.
        samples: Draws of the weights in a step.
        temperature: The weight of the divergence in training. By default it is 1, and less for a
            network so large, or so well trained, that the weights' noise would drown the data.

    >>> x = torch.linspace(-1, 1, 100)[:, None]
    >>> noise = dubiety.likelihoods.Gaussian(std=1.0)
    >>> posterior = dubiety.fit(torch.nn.Linear(1, 1), (x, 2 * x), noise, method="vi")
    >>> round(posterior.sample_weights(1000)["bias"].std().item(), 1)  # 1 / sqrt(100)
    0.1
    """

    name = "vi"
    table_hidden = (50,)
    covariance: str = "diagonal"
    _: KW_ONLY
    rank: int = 8
    estimator: str = "auto"

    def check(self) -> None:
        super().check()
        require_count("rank", self.rank)
        for option, choices in _CHOICES.items():
            if (value := getattr(self, option)) not in choices:
                raise InputError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")
        if self.covariance != "diagonal" and self.estimator not in ("auto", "weights"):
            raise InputError(f"estimator={self.estimator!r} needs covariance='diagonal'.")

    @property
    def table_noise(self) -> str:  # type: ignore[override]
        plain = self.estimator == "analytic" or self.covariance != "diagonal"
        return "gaussian" if plain else "robust"

    def fit(self, model: Model, run: Run) -> Variational:
        schedule = self.schedule(model, run.effort)
        start, size = model.start(1, run.generator)[0], model.network.size
        draws, noise = schedule.draws, Noise(start, run.generator)
        family: Family
        predictor, gamma = model.predictor, None
        if self.covariance == "diagonal":
            family = Factorised(self._estimator(model, draws, noise), draws, noise)
        else:
            if GammaNoise.suits(model.likelihood):
                gamma = GammaNoise(model, start[size:])
                model, start = model.using(likelihood=gamma), start[:size]
            rank = min(self.rank, len(start)) if self.covariance == "lowrank" else None
            family = Correlated(len(start), rank, draws, noise)
        solution = loop.maximise(model, family, start, schedule, run.generator, run.progress)
        if gamma:
            gamma.rate = model.data.pooled(gamma.rate)
        posterior = Variational.of(
            model, solution, schedule, run.generator, {"family": str(family)}
        )
        levels = gamma.levels(len(posterior.levels)) if gamma else posterior.levels
        return replace(posterior, predictor=predictor, levels=levels)

    def _estimator(self, model: Model, draws: int, noise: Noise) -> Estimator:
        if self.estimator == "analytic":
            return Analytic(model)
        if self.estimator == "local" or (
            self.estimator == "auto" and draws == 1 and _local_helps(model)
        ):
            return LocallySampled(model, noise)
        return (Graves if self.estimator == "graves" else Sampled)(draws, noise)


def _local_helps(model: Model) -> bool:
    """Whether it would cover every matrix, in a network so small that it adds little time."""
    network = model.network
    matrices = [slot for slot in network.layout if len(slot.shape) > 1]
    if stacks_cheaply(model) or network.size > _LOCAL_WEIGHTS or not matrices:
        return False
    return len(Local(network).slots) == len(matrices)
