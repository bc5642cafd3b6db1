"""What every method promises."""

import pickle

import pytest
import torch
from support import mlp, short, sine, untouched
from torch import nn

import dubiety
from dubiety import likelihoods, metrics
from dubiety.fitting import METHODS

pytestmark = pytest.mark.parametrize("name", METHODS)


def network(outputs=1):
    return mlp(1, 8, outputs, activation=nn.ReLU)


def fitted(name, net=None, data=None, **options):
    options = {"method": short(name), "effort": "quick"} | options
    return dubiety.fit(net or network(), data or sine(40), "gaussian", **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(), (1,), (2,)], ids=str)
def test_shapes_and_dtype(name, shape, dtype):
    net, (x, y) = network(max(shape, default=1)).to(dtype), sine(40)
    y = y.reshape(40, *[1] * len(shape)).expand(40, *shape)
    posterior = fitted(name, net, (x.numpy(), y.numpy()))
    p = posterior.predict(x[:7])
    for value in (p.mean, p.std, p.epistemic_std, p.aleatoric_std, *p.interval(0.9), p.cdf(y[:7])):
        assert (value.shape, value.dtype) == ((7, *shape), dtype)
        assert value.isfinite().all()
    assert p.log_prob(y[:7]).shape == (7,)
    assert p.sample(3).shape == posterior.sample_functions(x[:7], 3).shape == (3, 7, *shape)
    assert name in posterior.summary()
    if name != "nngp":  # a process has no weights
        shapes = {key: value.shape for key, value in posterior.sample_weights(50).items()}
        assert shapes == {key: (50, *value.shape) for key, value in net.named_parameters()}


def test_the_moments_are_those_of_the_samples_and_the_functions(name):
    posterior, x = fitted(name), sine(4, seed=1)[0]
    p, functions = posterior.predict(x), posterior.sample_functions(x, 2400)
    torch.testing.assert_close(p.sample(20_000).std(0), p.std, rtol=0.05, atol=0)
    assert ((functions.mean(0) - p.mean).abs() < 0.2 * p.std).all()
    assert ((functions.std(0) - p.epistemic_std).abs() < 0.2 * p.std).all()


class Doubled(likelihoods.Gaussian):
    def given(self, f, h):
        return super().given(2 * f, h)


OTHERS = {
    "function": lambda f: torch.distributions.Poisson(f[..., 0].exp()),
    "subclass": Doubled(),
    "counts": "negative_binomial",
}


@pytest.mark.parametrize("kind", OTHERS)
def test_any_likelihood_is_fitted_or_refused(name, kind):
    x = sine(60)[0]
    y, method = torch.poisson((1 + x[:, 0] / 3).exp()), short(name, epochs=60)
    if name in ("pbp", "nngp"):  # closed forms, of the built-in likelihoods alone
        with pytest.raises(dubiety.DubietyError, match=r"(?i)likelihood|noise"):
            dubiety.fit(network(), (x, y), OTHERS[kind], method=method)
        return
    p = dubiety.fit(network(), (x, y), OTHERS[kind], method=method, effort="quick").predict(x)
    lower, upper = p.interval(0.9)
    assert ((lower <= y) & (y <= upper)).float().mean() > 0.75
    assert metrics.rmse(p, y) < y.std()
    assert p.log_prob(y).isfinite().all()
    assert p.sample(2).shape == (2, 60)


def test_the_seed_alone_decides_the_result(name):
    net, x = network(), sine(5)[0]
    first, again, other = (fitted(name, net, seed=s).sample_functions(x, 3) for s in (1, 1, 2))
    assert torch.equal(first, again)
    assert name == "nngp" or not torch.equal(first, other)


def test_rows_do_not_affect_each_other(name):
    posterior, x = fitted(name), sine(100, seed=1)[0]
    whole, order = posterior.predict(x), torch.randperm(100)[:9]
    part = posterior.predict(x[order])
    torch.testing.assert_close((part.mean, part.std), (whole.mean[order], whole.std[order]))


def test_module_and_global_state_are_untouched(name):
    net = network()
    with untouched(net):
        fitted(name, net).predict(sine(5)[0]).sample(2)


def test_survives_saving_pickling_and_changes_to_the_module(name, tmp_path):
    net, (x, y) = network(), sine(9)
    posterior = fitted(name, net)
    expected = posterior.predict(x).log_prob(y)
    posterior.save(tmp_path / "net.dub")
    with torch.no_grad():
        net[0].weight.zero_()
    loaded = dubiety.load(tmp_path / "net.dub", network())
    for other in (posterior, loaded, pickle.loads(pickle.dumps(posterior))):
        assert torch.equal(other.predict(x).log_prob(y), expected)
        assert other.summary() == posterior.summary()


@pytest.mark.slow
def test_defaults_are_calibrated_in_raw_units(name):
    (x, y), (x_new, y_new) = sine(300), sine(2000, seed=1)
    model = dubiety.BayesianRegressor(method=name).fit(50 * x + 900, 1000 * y + 1e6)
    p = model.predict_dist(50 * x_new + 900)
    scores = metrics.scores(p, 1000 * y_new + 1e6)
    assert scores["rmse"] < 125
    assert 0.83 < scores["coverage"] < 0.97
    assert scores["width"] < 1.5 * 329
    far = model.predict_dist([[900 - 600], [900 + 600]]).epistemic_std
    assert name == "map" or far.min() > 3 * p.epistemic_std.mean()
