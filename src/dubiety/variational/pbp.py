"""Probabilistic backpropagation, whose predictions come from moments and not from draws."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dubiety import data
from dubiety.data import Inputs
from dubiety.errors import InputError, NumericalError
from dubiety.inference import starts
from dubiety.inference.method import Method, Run
from dubiety.inference.module import Components
from dubiety.model.distributions.observation import LocationScale, Observation
from dubiety.model.joint import Model
from dubiety.model.likelihoods import Likelihood
from dubiety.model.predictive import Blocks
from dubiety.model.priors.base import NormalDensity
from dubiety.model.priors.hierarchical import GroupDensity
from dubiety.network.compiled.moments import Moments
from dubiety.runtime import randomness
from dubiety.runtime.checkpoints import resuming
from dubiety.variational import annealing, filtering
from dubiety.variational.normal import VariationalNormal
from dubiety.variational.objectives import has_conjugate_noise, is_normal
from dubiety.variational.posterior import Variational
from dubiety.variational.propagation import propagate
from dubiety.variational.schedule import Stage, Training, is_linear, magnitudes

# Pairs of normal draws that stand for a prediction, when it is calibrated.
_PAIRS = 16


@dataclass(eq=False, repr=False, kw_only=True)
class Propagated(Variational):
    """Predicts one normal for each row. The one row of `levels` gives the expected noise."""

    def _blocks(self, x: Inputs) -> Blocks:
        predictor, calibration = self.predictor, self.calibration
        levels = calibration.hyperparameters(predictor.likelihood, self.levels)

        def make(rows: slice) -> Observation:
            mean, doubt = self._moments(data.take(x, rows)).chunk(2)
            doubt = doubt * calibration.spread**2
            noise = predictor.likelihood.given(mean, levels)
            assert isinstance(noise, LocationScale)
            scale = (noise.variance + doubt).sqrt()
            return predictor.outward(LocationScale(mean, scale, latent_variance=doubt))

        return Blocks(make, data.count(x), 24 * math.prod(predictor.network.output_shape), 1 << 14)

    def _components(self) -> Components:
        raise self._not_a_module("it predicts by propagating moments, in compiled code")

    def _draws_at(self, x: Inputs) -> tuple[Tensor, Tensor]:
        mean, doubt = self._moments(x)
        half = randomness.normal(mean[0], randomness.seeded(0, mean.device), _PAIRS)
        noise = torch.cat([half, -half]) / half.square().mean(0).sqrt()
        return mean + doubt.sqrt() * noise[:, None], self.levels.expand(len(noise), -1)

    def _moments(self, x: Inputs) -> Tensor:
        """The outputs' means and variances, ``(2, N, O)``."""
        moments = Moments(self.predictor.network, "pbp")
        found = propagate(moments, moments.weights(self.q.mean, self.q.variance), x)
        self.predictor.require_finite(found)
        return found.to(self.levels.device)


# The paper's prior for both precisions has this shape and rate, on standardised data.
_GAMMA = 6.0
_PASSES = 40
_PARTS = 8  # of a pass, after each of which earlier passes are partly forgotten
# A trial of a temperature takes in about so many rows, at most.
_TRIAL_ROWS = 20_000


@dataclass(frozen=True, kw_only=True)
class PBP(Method):
    """Probabilistic backpropagation (Hernández-Lobato and Adams 2015), for dense ReLU regression.

    Independent normal weights take in one row at a time. Moments go forward to give the row's
    ``Z = N(y | mean, variance + noise)``, and each weight then moves by ``m += v dlogZ/dm`` and
    ``v -= v**2 ((dlogZ/dm)**2 - 2 dlogZ/dv)``. The precisions of the noise and of the prior have
    Gamma posteriors, and the prior's factors are refined after each pass.

    The paper counts every row again in each pass. Here later passes forget earlier ones, as in
    stochastic expectation propagation (Li et al. 2015), so that a row counts ``1 / temperature``
    times. The means start from ordinary training, since filtering alone misses sharp bends; but
    at random, as in the paper, if held-out rows show that training to overfit.

    Args:
        epochs: Passes over the rows. By default 40, and fewer beyond 50,000 rows.
        temperature: The weight of the prior against the data. By default it is the one that best
            predicts held-out rows, and 1 for a linear model.

    >>> net = torch.nn.Sequential(torch.nn.Linear(1, 20), torch.nn.ReLU(), torch.nn.Linear(20, 1))
    >>> x = torch.linspace(-2, 2, 100)[:, None]
    >>> y = x.abs() + torch.randn(100, 1) / 10
    >>> posterior = dubiety.fit(net, (x, y), "gaussian", method="pbp")
    >>> round(posterior.predict([[-1.0]]).mean.item())
    1
    """

    name = "pbp"
    reuses_features = takes_weights = False
    epochs: int | None = None
    temperature: float | None = None

    def most_hidden_layers(self, rows: int) -> int:
        return 2  # it takes each layer's units as independent, and that error compounds

    def takes(self, likelihood: Likelihood) -> bool:
        return is_normal(likelihood)

    def check(self) -> None:
        Training(temperature=self.temperature).check()

    def fit(self, model: Model, run: Run) -> Propagated:
        moments = Moments(model.network, "pbp")
        _require_normal(model)
        model = replace(model, data=model.data.whole())
        passes = self.epochs or math.ceil(
            run.effort * _PASSES * min(1, (5e4 / len(model.data)) ** 0.5)
        )
        schedule = Training(samples=1, temperature=self.temperature).schedule(model, run.effort)
        learner = _Filter(moments, passes, run.generator)
        annealed = annealing.anneal(learner, model, schedule, run)
        posterior = annealed.describe(learner.posterior(model, annealed.state, 1))
        posterior.notes["training"] = f"{passes:,} passes of assumed-density filtering"
        return posterior


@dataclass(frozen=True)
class _State:
    """The state that filtering starts from, and what it last found."""

    centre: Tensor
    q: VariationalNormal
    levels: Tensor


@dataclass(frozen=True)
class _Filter:
    """Each stage filters afresh, from means at the warm start, or else random ones."""

    moments: Moments
    passes: int
    generator: torch.Generator

    def start(self, model: Model) -> _State:
        return _point(model, starts.initial(model, 1, self.generator)[0])

    def train(self, state: _State, stage: Stage) -> _State:
        model = stage.model
        if stage.role == "retrial" and not model.pretrained:
            state = self.start(model)  # filtering does not undo a warm start that overfits
        if stage.role != "first":
            return self._filtered(state.centre, stage)
        if model.pretrained or is_linear(model):
            return state
        return _point(model, stage.best_mode(state.centre))

    def posterior(self, model: Model, state: _State, draws: int) -> Propagated:
        return Propagated(predictor=model.predictor, q=state.q, levels=state.levels)

    def _filtered(self, centre: Tensor, stage: Stage) -> _State:
        model, moments, size = stage.model, self.moments, stage.model.network.size
        rows, generator = model.data.whole(), self.generator
        prior, variances = _prior(model, centre)
        weights, sites = _start(model, moments, centre[:size], variances, prior, stage.temperature)
        noise, units = _noise(model, centre[size:])
        arrays = (
            moments.table,
            weights,
            moments.tape(),
            moments.rows(rows.x),
            moments.rows(rows.y),
        )
        passes = self.passes
        if stage.role != "last":
            passes = min(passes, math.ceil(_TRIAL_ROWS / len(rows)))
        for done in resuming(range(passes), weights, sites, prior, noise, generator):
            order = torch.randperm(len(rows), generator=generator, device=rows.y.device).cpu()
            for some in order.tensor_split(_PARTS):
                filtering.absorb(*arrays, some.numpy(), noise, units)
                if done:
                    kept = 1 / (1 + stage.temperature * len(some) / len(rows))
                    filtering.forget(weights[:, :size], sites, noise, _GAMMA, kept)
            if prior[0] < math.inf:
                filtering.refine_prior(weights, sites, prior, variances)
        stage.advance(stage.plan.steps)
        mean, variance = torch.from_numpy(weights[:, :size]).to(centre)
        if not (mean.isfinite().all() and variance.isfinite().all()):
            raise NumericalError("pbp left the finite numbers. Check that X and y are not huge.")
        learned = [0.5 * math.log(filtering.expected_variance(g)) for g in noise if g[0] < math.inf]
        levels = centre.new_tensor([learned], dtype=torch.float64)
        return _State(centre, VariationalNormal(mean, variance.sqrt()), levels)


def _point(model: Model, centre: Tensor) -> _State:
    weights, h = centre.tensor_split([model.network.size])
    return _State(centre, VariationalNormal(weights, torch.zeros_like(weights)), h[None].double())


def _require_normal(model: Model) -> None:
    likelihood, prior = model.likelihood, model.prior
    if not has_conjugate_noise(likelihood):
        culprit = likelihood.name if likelihood.is_built_in else "a likelihood of your own"
        raise InputError(
            "pbp is for regression with the gaussian likelihood and its own noise prior, not "
            f"{'a noise_prior' if is_normal(likelihood) else culprit}. "
            "method='vi' takes any likelihood."
        )
    proper = isinstance(prior, NormalDensity) and bool((prior.precision > 0).all())
    if not (proper or isinstance(prior, GroupDensity)):
        raise InputError("pbp needs prior='auto' or a Normal one. method='vi' takes any prior.")


def _prior(model: Model, start: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The Gamma of the prior's precision, and each weight's variance when that precision is 1."""
    network = model.network
    if isinstance(model.prior, NormalDensity):
        return np.array([math.inf, 1.0]), 1 / model.prior.precision.double().cpu().numpy()
    if model.pretrained:
        sizes = magnitudes(model, start)[: network.size]
        return np.full(2, _GAMMA), sizes.double().square().cpu().numpy()
    inputs = {name: k.inputs for k in network.structure.dense for name in (k.weight, k.bias)}
    parts = [np.full(slot.size, 1 / (inputs.get(slot.name, 0) + 1)) for slot in network.layout]
    return np.full(2, _GAMMA), np.concatenate(parts)


def _start(
    model: Model,
    moments: Moments,
    given: Tensor,
    variances: np.ndarray,
    prior: np.ndarray,
    temperature: float,
) -> tuple[np.ndarray, np.ndarray]:
    """The weights' moments, and the prior's sites, before any row."""
    variance = torch.from_numpy(variances * filtering.expected_variance(prior))
    sites = np.zeros((len(variances), 4))
    sites[:, 0] = 1 / variance
    if model.pretrained:  # the prior is centred on the trained weights
        sites[:, 1] = given.cpu() / variance
    elif is_linear(model):
        return moments.weights(torch.zeros_like(given), variance), sites
    return moments.weights(given, variance * min(1, temperature) ** 2), sites


def _noise(model: Model, levels: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The Gammas of the noise's precisions, and each target's variance when its precision is 1."""
    unit = model.likelihood.given(
        model.data.sample.y[None, :1].double(), torch.zeros_like(levels)[None]
    )
    assert isinstance(unit, LocationScale)
    # A trained network's residuals say how large the noise is.
    guesses = (2 * levels * model.pretrained).exp().tolist()
    gammas = [(_GAMMA, _GAMMA * guess) for guess in guesses] or [(math.inf, 1.0)]
    return np.array(gammas), unit.variance.flatten().cpu().numpy()
