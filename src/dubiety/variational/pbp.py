"""Probabilistic backpropagation, whose predictions come from moments and not from draws."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dubiety import data
from dubiety.data import Inputs
from dubiety.errors import InputError, NumericalError
from dubiety.inference.method import Method, Run
from dubiety.model.distributions.observation import LocationScale, Observation
from dubiety.model.joint import Model
from dubiety.model.likelihoods import Likelihood
from dubiety.model.predictive import Blocks
from dubiety.model.priors.base import NormalDensity
from dubiety.model.priors.hierarchical import GroupDensity
from dubiety.network.compiled.moments import Moments
from dubiety.runtime import randomness
from dubiety.runtime.checkpoints import resuming
from dubiety.variational import filtering
from dubiety.variational.normal import VariationalNormal
from dubiety.variational.objectives import has_conjugate_noise, is_normal
from dubiety.variational.posterior import Variational
from dubiety.variational.schedule import magnitudes


@dataclass(eq=False, repr=False, kw_only=True)
class Propagated(Variational):
    """Predicts one normal for each row. The one row of `levels` gives the expected noise."""

    def _blocks(self, x: Inputs) -> Blocks:
        predictor = self.predictor
        moments = Moments(predictor.network, "pbp")
        weights = moments.weights(self.q.mean, self.q.variance)

        def make(rows: slice) -> Observation:
            found = moments.forward(weights, data.take(x, rows)).to(self.levels.device)
            predictor.require_finite(found)
            mean, doubt = found.chunk(2)
            noise = predictor.likelihood.given(mean, self.levels)
            assert isinstance(noise, LocationScale)
            scale = (noise.variance + doubt).sqrt()
            return predictor.outward(LocationScale(mean, scale, latent_variance=doubt))

        return Blocks(make, data.count(x), 24 * int(moments.table[-1, 1]), 1 << 14)


# The paper's prior for both precisions has this shape and rate, on standardised data.
_GAMMA = 6.0


@dataclass(frozen=True, kw_only=True)
class PBP(Method):
    """Probabilistic backpropagation (Hernández-Lobato and Adams 2015), for dense ReLU regression.

    Independent normal weights take in one row at a time. Moments go forward to give the row's
    ``Z = N(y | mean, variance + noise)``, and each weight then moves by ``m += v dlogZ/dm`` and
    ``v -= v**2 ((dlogZ/dm)**2 - 2 dlogZ/dv)``. The precisions of the noise and of the prior have
    Gamma posteriors, and the prior's factors are refined after each of the `epochs` passes.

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

    def takes(self, likelihood: Likelihood) -> bool:
        return is_normal(likelihood)

    def fit(self, model: Model, run: Run) -> Propagated:
        moments, size, data = Moments(model.network, "pbp"), model.network.size, model.data.whole()
        y = data.y
        _require_normal(model)
        start = model.start(1, run.generator)[0]
        prior, variances = _prior(model, start)
        weights, sites = _start(model, moments, start[:size], variances, prior, run.generator)
        noise, units = _noise(model, start[size:])
        arrays = (
            moments.table,
            weights,
            moments.tape(),
            moments.rows(data.x),
            moments.rows(y),
        )
        epochs = self.epochs or math.ceil(run.effort * 40 * min(1, (5e4 / len(y)) ** 0.5))
        with run.progress("Filtering", epochs * len(y)) as advance:
            for _ in resuming(range(epochs), weights, sites, prior, noise, run.generator):
                order = torch.randperm(len(y), generator=run.generator, device=y.device).cpu()
                for rows in order.split(1 + 10**7 // size):
                    filtering.absorb(*arrays, rows.numpy(), noise, units)
                    advance(len(rows))
                if prior[0] < math.inf:
                    filtering.refine_prior(weights, sites, prior, variances)
        mean, variance = torch.from_numpy(weights[:, :size]).to(start)
        if not (mean.isfinite().all() and variance.isfinite().all()):
            raise NumericalError("pbp left the finite numbers. Check that X and y are not huge.")
        learned = [0.5 * math.log(filtering.expected_variance(g)) for g in noise if g[0] < math.inf]
        return Propagated(
            predictor=model.predictor,
            q=VariationalNormal(mean, variance.sqrt()),
            levels=start.new_tensor([learned], dtype=torch.float64),
            notes={"training": f"{epochs:,} passes of assumed-density filtering"},
        )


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
    generator: torch.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """The weights' moments, and the prior's sites, before any row."""
    variance = torch.from_numpy(variances * filtering.expected_variance(prior))
    sites = np.zeros((len(variances), 4))
    sites[:, 0] = 1 / variance
    if model.pretrained:
        narrow = 1e-3 * magnitudes(model, given).square().cpu()
        return moments.weights(given, variance.minimum(narrow)), sites
    # Random means make the hidden units differ.
    mean = randomness.normal(given, generator).cpu() * variance.sqrt() / 2
    mean *= len(moments.table) > 1
    sites[:, 1] = mean / variance
    return moments.weights(mean, variance), sites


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
