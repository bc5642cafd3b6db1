"""The methods that fit a normal distribution to the weights."""

from dataclasses import KW_ONLY, dataclass, replace

from torch import Tensor

from dubiety.errors import InputError, require_count
from dubiety.inference import starts
from dubiety.inference.method import Method, Run
from dubiety.model.joint import Model
from dubiety.model.likelihoods import Likelihood
from dubiety.model.priors.hierarchical import GroupDensity
from dubiety.model.priors.scale_mixture import MixtureDensity
from dubiety.network.local_reparameterisation import Local
from dubiety.runtime.fast_normals import NormalPool
from dubiety.variational.covariances import Correlated, Covariance, Factorised
from dubiety.variational.gradients import Analytic, Estimator, Graves, LocallySampled, Sampled
from dubiety.variational.loop import Ascent
from dubiety.variational.objectives import GammaNoise, is_normal
from dubiety.variational.posterior import Variational
from dubiety.variational.schedule import Training, magnitudes

_CHOICES = {
    "covariance": ("diagonal", "lowrank", "full"),
    "estimator": ("auto", "weights", "local", "graves", "analytic"),
}
# Beyond this many weights, matrix products dominate a step, and local noise doubles them.
_LOCAL_WEIGHTS = 150_000


@dataclass(frozen=True)
class VI(Training, Method):
    """The normal ``q`` that maximises ``E[log p(y | w, X)] - KL(q || p)``, a bound on the evidence.

    Args:
        covariance: ``"diagonal"`` (Hinton and van Camp 1993; Graves 2011), ``"full"`` (Barber and
            Bishop 1998) or ``"lowrank"``: a diagonal plus `rank` columns. Under the automatic prior
            the weights' precisions have free-form Gamma factors; with the last two, so has the
            precision of gaussian noise.
        rank: The columns of a ``"lowrank"`` covariance.
        estimator: For a diagonal covariance, how gradients are found: from draws of the
            ``"weights"``, by ``"local"`` reparameterisation, as ``"graves"`` did, or from
            ``"analytic"`` moments.
        epochs: Passes over the rows. By default they follow from the rows and `effort`, and
            training ends sooner if it converges.
        batch_size: Rows in a step.
        samples: Draws of the weights in a step.
        temperature: The weight of the divergence from the prior. By default it is the one that
            best predicts held-out rows, and 1 for a linear model.

    >>> x = torch.linspace(-1, 1, 100)[:, None]
    >>> noise = dubiety.likelihoods.Gaussian(std=1.0)
    >>> posterior = dubiety.fit(torch.nn.Linear(1, 1), (x, 2 * x), noise, method="vi")
    >>> round(posterior.sample_weights(1000)["bias"].std().item(), 1)  # 1 / sqrt(100)
    0.1
    """

    name = "vi"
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

    def takes(self, likelihood: Likelihood) -> bool:
        return self.estimator != "analytic" or is_normal(likelihood) or likelihood.has_classes

    def most_hidden_layers(self, rows: int) -> int | None:
        return 1 if self.estimator == "analytic" else super().most_hidden_layers(rows)

    def fit(self, model: Model, run: Run) -> Variational:
        schedule = self.schedule(model, run.effort)
        start, size = starts.initial(model, 1, run.generator)[0], model.network.size
        draws, noise = schedule.draws, NormalPool(start, run.generator)
        family: Covariance
        level = None
        if self.covariance == "diagonal":
            family = Factorised(self._estimator(model, draws, noise), draws, noise)
        else:
            if GammaNoise.suits(model.likelihood):
                start, level = start[:size], start[size:]
            rank = min(self.rank, len(start)) if self.covariance == "lowrank" else None
            family = Correlated(len(start), rank, draws, noise)
        return Ascent(family, start, run.generator, level=level).fit(model, schedule, run)

    def _estimator(self, model: Model, draws: int, noise: NormalPool) -> Estimator:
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
    if network.is_compiled or network.size > _LOCAL_WEIGHTS or not matrices:
        return False
    return len(Local(network).slots) == len(matrices)


# The automatic mixture's first scales, as multiples of a tensor's natural size.
_WIDE, _NARROW = 1.4, 0.14


@dataclass(frozen=True, kw_only=True)
class BayesByBackprop(Training, Method):
    """Independent normal weights under a scale-mixture prior (Blundell et al. 2015).

    It maximises ``E[log p(y | w) + log p(w) - log q(w)]`` by reparameterised draws, `samples` of
    them a step. In place of the automatic prior, each tensor gets a mixture whose components are
    learned; ``prior=dubiety.priors.ScaleMixture(...)`` states one instead. The narrow component
    gathers the weights that are not needed, so the posterior prunes well.

    Args:
        epochs: Passes over the rows. By default they follow from the rows and `effort`, and
            training ends sooner if it converges.
        batch_size: Rows in a step.
        samples: Draws of the weights in a step.
        temperature: The weight of the divergence from the prior. By default it is the one that
            best predicts held-out rows, and 1 for a linear model.

    >>> net = torch.nn.Linear(4, 1)
    >>> x = torch.randn(200, 4)
    >>> posterior = dubiety.fit(net, (x, x[:, 2] + torch.randn(200) / 10), "gaussian", method="bbb")
    >>> posterior.prune(0.75).sample_weights(1)["weight"].round().flatten().abs()
    tensor([0., 0., 1., 0.])
    """

    name = "bbb"

    def fit(self, model: Model, run: Run) -> Variational:
        start, notes = starts.initial(model, 1, run.generator)[0], {}
        if isinstance(model.prior, GroupDensity):
            model = replace(model, prior=_automatic_mixture(model, start))
            notes["prior"] = "a scale mixture for each tensor, with learned components"
        schedule = self.schedule(model, run.effort)
        draws, noise = schedule.draws, NormalPool(start, run.generator)
        family = Factorised(Sampled(draws, noise), draws, noise)
        posterior = Ascent(family, start, run.generator).fit(model, schedule, run)
        posterior.notes |= notes
        return posterior


def _automatic_mixture(model: Model, start: Tensor) -> MixtureDensity:
    layout, sizes, parts = model.network.layout, magnitudes(model, start), {}
    for slot in layout:
        unit = float(sizes[slot.span.start]) if model.pretrained else slot.fan_in**-0.5
        parts[slot.name] = (0.5, _WIDE * unit, _NARROW * unit)
    return MixtureDensity(layout, parts, start.new_empty(0), learn=True)


@dataclass(frozen=True)
class AlphaDivergence(Training, Method):
    """Independent normal weights, fitted by black-box alpha (Hernández-Lobato et al. 2016).

    In the form of Li and Gal (2017), it maximises
    ``sum_rows log E[p(y | w, x)**alpha] / alpha - KL(q || p)``, with `samples` draws for each
    expectation. At ``alpha=0`` that is `VI`. Towards 1 it scores the mixture's predictions rather
    than each draw's, and gives a wider posterior.

    Args:
        alpha: From 0 to 1.
        epochs: Passes over the rows. By default they follow from the rows and `effort`, and
            training ends sooner if it converges.
        batch_size: Rows in a step.
        samples: Draws of the weights in a step.
        temperature: The weight of the divergence from the prior. By default it is the one that
            best predicts held-out rows, and 1 for a linear model.

    >>> x = torch.linspace(-1, 1, 100)[:, None]
    >>> method = dubiety.methods.AlphaDivergence(alpha=0.5, epochs=500)
    >>> data = (x, 2 * x + torch.randn(100, 1) / 10)
    >>> posterior = dubiety.fit(torch.nn.Linear(1, 1), data, "gaussian", method=method)
    >>> round(posterior.predict([[1.0]]).mean.item())
    2
    """

    name = "alpha"
    alpha: float = 0.5

    def check(self) -> None:
        super().check()
        if not (hasattr(self.alpha, "__float__") and 0 <= self.alpha <= 1):
            raise InputError(f"alpha must be a number from 0 to 1, not {self.alpha!r}.")
        if self.samples is not None:
            require_count("samples", self.samples, 2)  # with one, alpha has no effect

    def fit(self, model: Model, run: Run) -> Variational:
        schedule = self.schedule(model, run.effort)
        start = starts.initial(model, 1, run.generator)[0]
        draws = self.samples or (8 if model.network.is_compiled else 4)
        schedule = replace(schedule, draws=draws)
        noise = NormalPool(start, run.generator)
        family = Factorised(Sampled(draws, noise), draws, noise)
        posterior = Ascent(family, start, run.generator, self.alpha).fit(model, schedule, run)
        posterior.notes["objective"] = f"alpha-divergence, alpha = {self.alpha:g}"
        return posterior
