"""`Posterior.to_module` against `Posterior.predict`."""

import copy
import pickle
from itertools import product

import pytest
import torch
from architectures import CASES
from exporting import QUICK, WAYS, assert_predicts, eager, exported, in_onnx
from mixtures import KINDS, made
from support import mlp, short, sine, untouched
from torch import nn

import dubiety
from dubiety import likelihoods
from dubiety.errors import UndefinedError
from dubiety.inference.samples import Samples
from dubiety.methods import Dropout, Laplace
from dubiety.model.distributions import traceable
from dubiety.model.distributions.counts import Counts
from dubiety.model.likelihoods.separate import Separate
from dubiety.model.predictor import Predictor
from dubiety.model.standardisation import Units
from dubiety.network import Network

X, Y = sine(40)
LABELS = Y.round().long() + 1


def check(posterior, x, way, interval=False):
    """An interval is slow to trace, so in ONNX it is checked only where it is asked for."""
    level = 0.9 if interval or way is not in_onnx else None
    run = way(posterior.to_module(level), x)
    for rows in (x, dubiety.data.take(x, slice(3, 4))):
        assert_predicts(run(rows), posterior.predict(rows), level)


def drawn(likelihood, outputs, hyperparameters, shape=()):
    """Seven random draws, with no fit."""
    network = Network(mlp(1, 6, outputs), X)
    states = torch.cat([network.weights, torch.zeros(hyperparameters)])
    states = states + 0.2 * torch.randn(7, 1, len(states))
    return Samples(predictor=Predictor(network, likelihood, Units(), shape), states=states)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["mclmc", "ensemble", "map", "vi", "ivon", "dropout"])
def test_each_family_of_draws_with_its_calibration(name, way):
    posterior = dubiety.fit(mlp(1, 8, 1), (X * 50 + 7, Y * 1e-9), "gaussian", method=short(name))
    check(posterior.with_calibration(spread=1.7, noise=1.3), X * 60, way)


TARGETS = {
    "student_t": (likelihoods.StudentT(heteroscedastic=True), 4, torch.stack([Y + 1e6, -Y], 1)),
    "heteroscedastic": ("heteroscedastic", 2, Y),
    "categorical": ("categorical", 3, LABELS),
    "bernoulli": ("bernoulli", 1, Y > 0),
    "ordinal": ("ordinal", 1, LABELS),
    "poisson": ("poisson", 1, LABELS * 9),
    "negative_binomial": ("negative_binomial", 1, LABELS**4 * 5),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", TARGETS)
def test_each_likelihood(kind, way):
    likelihood, outputs, y = TARGETS[kind]
    posterior = dubiety.fit(mlp(1, 8, outputs), (X, y), likelihood, method=short("ensemble"))
    check(posterior, X, way, interval=kind in ("heteroscedastic", "ordinal", "poisson"))


@pytest.mark.parametrize(
    ("kind", "way"),
    [*product(KINDS, QUICK), pytest.param("shares", in_onnx, marks=pytest.mark.slow)],
)
def test_each_shape_of_mixture_at_an_exposure(kind, way):
    likelihood = made(kind, 2, 1)[0]
    if likelihood.support.atoms == (0,):
        likelihood = type(likelihood)(**vars(likelihood) | {"saturation": 0.7})
    posterior, exposure = drawn(likelihood, likelihood.width, 3), torch.linspace(0.2, 3, len(X))
    run = way(posterior.to_module(0.8), X, exposure)
    assert_predicts(run(X, exposure), posterior.predict(X).exposed(exposure), 0.8)


@pytest.mark.parametrize("way", WAYS)
def test_separate_targets(way):
    parts = tuple(made(kind, 1, 1)[0] for kind in ("plain", "amounts"))
    check(drawn(Separate(parts), sum(part.width for part in parts), 4, (2,)), X, way)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("kind", "structure"),
    [
        ("student_t", "full"),
        ("categorical", "full"),
        ("categorical", "kronecker"),
        ("poisson", "diagonal"),
        ("gaussian", "kronecker"),
    ],
)
def test_last_layer_laplace(kind, structure, way):
    likelihood, outputs, y = TARGETS.get(kind, (kind, 2, torch.stack([Y, Y**2], 1)))
    method, net = Laplace(structure=structure), mlp(1, 8, outputs, activation=nn.ReLU)
    options = {"method": method, "parameters": "last_layer", "pretrained": True}
    posterior = dubiety.fit(net, (X, y), likelihood, **options)
    check(posterior.with_calibration(spread=0.8), X, way)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *((kind, "ensemble") for kind in ("convolution", "attention", "pair", "shared", "tagger")),
        *((kind, "laplace") for kind in ("segmenter", "tagger")),
        ("recurrent", "ensemble"),
    ],
)
def test_other_networks(kind, name, way):
    case = CASES[kind](12)
    options = {"parameters": "last_layer", "pretrained": True} if name == "laplace" else {}
    method = short(name, epochs=2)
    posterior = dubiety.fit(case.net, (case.x, case.y), case.likelihood, method=method, **options)
    check(posterior, case.x, way)


@pytest.mark.parametrize("way", WAYS)
def test_a_networks_own_dropout(way):
    attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    layers = [nn.Linear(1, 8), nn.Dropout(0.3), nn.Unflatten(1, (2, 4)), attention, nn.Flatten()]
    net = nn.Sequential(*layers, nn.Linear(8, 1))
    check(dubiety.fit(net, (X, Y), "gaussian", method=Dropout(epochs=3, draws=6)), X, way)


@pytest.mark.parametrize("way", WAYS)
def test_ones_own_likelihood_has_moments(way):
    def gamma(f):
        return torch.distributions.Gamma(2.0, 2 / f[..., 0].exp())

    posterior = dubiety.fit(mlp(1, 8, 1), (X, Y.exp()), gamma, method=short("ensemble"))
    assert_predicts(way(posterior.to_module(), X)(X), posterior.predict(X), None)


def test_it_is_exported_for_any_number_of_rows():
    posterior = dubiety.fit(mlp(1, 8, 3), (X, LABELS), "categorical", method=short("ensemble"))
    check(posterior.with_calibration(temperature=2), X, exported)


def test_it_is_a_module_of_its_own():
    net = nn.Sequential(nn.Linear(1, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 1))
    posterior = dubiety.fit(net, (X, Y), "student_t", method=short("ensemble"))
    expected = posterior.predict(X)
    with untouched(net):
        module = posterior.to_module(None)
    for same in (pickle.loads(pickle.dumps(module)), copy.deepcopy(module).train()):
        assert_predicts(same(X), expected, None)
    x = X.clone().requires_grad_()
    module(x)["mean"].sum().backward()
    assert x.grad.abs().min() > 0
    for tensor in module.state_dict().values():
        tensor.zero_()
    assert torch.equal(posterior.predict(X).mean, expected.mean)
    check(posterior, X, eager)


@pytest.mark.parametrize(
    ("name", "layer", "cause"),
    [
        ("laplace", nn.Tanh(), "parameters='last_layer'"),
        ("nngp", nn.ReLU(), "not a fixed set of passes"),
        ("pbp", nn.ReLU(), "propagating moments"),
        ("dropout", nn.AlphaDropout(0.3), "masks of its own"),
    ],
)
def test_the_rest_are_refused(name, layer, cause):
    net = nn.Sequential(nn.Linear(1, 6), layer, nn.Linear(6, 1))
    posterior = dubiety.fit(net, (X, Y), "gaussian", method=short(name, epochs=2), effort="quick")
    with pytest.raises(UndefinedError, match=cause):
        posterior.to_module()


@pytest.mark.parametrize("shape", [None, 0.02, 0.3, 1.0, 7.0, 1e3, 8e6])
def test_the_integrated_distribution_function_of_counts_is_scipys(shape):
    log_rate = torch.linspace(-9, 16, 60, dtype=torch.float64)[None, :, None]
    exact = Counts(log_rate, shape and log_rate.new_full((1, 1, 1), shape))
    integrated = traceable.traceable(exact, iter([]))
    error = 2e-5 if shape == 0.02 else 1e-6
    for q in (0.001, 0.05, 0.3, 0.5, 0.7, 0.95, 0.999):
        for y in (exact.quantile(q), exact.quantile(q) - 1):
            torch.testing.assert_close(integrated.cdf(y), exact.cdf(y), rtol=0, atol=error)
