"""Ways in which libraries like this one have gone wrong, that no other test rules out."""

import copy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
import torch
from architectures import CASES
from support import BRIEF, mlp, model_of, short, sine, untouched
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import dubiety
from dubiety import BayesianRegressor, metrics
from dubiety.fitting import METHODS
from dubiety.methods import Laplace
from dubiety.runtime import budget


class Largest(TorchDispatchMode):
    """Notes the bytes of the largest tensor that is made."""

    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("name", ["laplace", "dropout", "vi", "sghmc"])
def test_the_mode_that_a_model_was_left_in_makes_no_difference(name):
    net, x, y, likelihood = CASES["convolution"](30)
    net.insert(3, nn.Dropout())
    options = {"method": short(name, epochs=3), "pretrained": True}
    fits = [dubiety.fit(net.train(mode), (x, y), likelihood, **options) for mode in (True, False)]
    assert torch.equal(*(posterior.predict(x).probs for posterior in fits))


def test_dropout_leaves_batch_norm_alone():
    net, x, y, likelihood = CASES["convolution"](200)
    net.insert(3, nn.Dropout(0.1))
    adam = torch.optim.Adam(net.parameters(), 0.03)
    for _ in range(60):
        nn.functional.cross_entropy(net(x), y).backward()
        adam.step()
        adam.zero_grad()
    with untouched(net):
        posterior = dubiety.fit(net, (x, y), likelihood, method="dropout", pretrained=True)
        before = posterior.predict(x[y == 1])  # a batch whose own statistics would mislead
        posterior.predict(100 * x)
    assert metrics.accuracy(before, y[y == 1]) > 0.95
    assert torch.equal(posterior.predict(x[y == 1]).probs, before.probs)


def test_energy_differences_survive_many_rows_in_float32():
    x, y = sine(400_000)
    model = model_of(nn.Linear(1, 1), x, y, prior=dubiety.priors.Flat())
    state = torch.tensor([[0.3, 0.0, -0.5]])
    moved = state + torch.tensor([0.0, 1e-3, 0.0])
    (before, first), (after, last) = model.log_joint(state), model.log_joint(moved)
    assert float(after - before) == pytest.approx(1e-3 * float((first + last)[0, 1]) / 2, abs=0.02)


@pytest.mark.parametrize("name", ["mclmc", "vi", "laplace"])
def test_prediction_memory_does_not_grow_with_rows_times_draws(name, monkeypatch):
    monkeypatch.setattr(budget, "CACHE_BYTES", 1 << 20)
    method = short(name, draws=200, thinning=8, epochs=5)
    posterior = dubiety.fit(mlp(1, 4, 2), sine(30), "heteroscedastic", method=method)
    p = posterior.predict(sine(20_000)[0])
    with Largest() as largest:
        assert p.std.isfinite().all()
    assert len(p._kept) == 1
    assert largest.size <= 2 * budget.BLOCK_BYTES


@pytest.mark.parametrize("structure", ["auto", "diagonal"])
def test_a_wide_head_needs_no_jacobian(structure):
    net, x, method = nn.Linear(128, 3100), torch.randn(50, 128), Laplace(structure=structure)
    with Largest() as largest:
        posterior = dubiety.fit(
            net, (x, torch.arange(50)), "categorical", method=method, pretrained=True
        )
        assert posterior.predict(x[:1]).probs.sum().item() == pytest.approx(1)
    assert largest.size < 64 << 20  # one row's would take 4.9 GB


@pytest.mark.slow
def test_a_script_without_a_main_guard_and_a_new_process(tmp_path):
    make = "import dubiety, torch.nn as nn\nnet = nn.Sequential(nn.Linear(1, 4), nn.Linear(4, 1))\n"
    fit = "x = [[n / 25] for n in range(50)]\ny = [9 * v + v % 0.07 for (v,) in x]\n"
    fit += "p = dubiety.fit(net, (x, y), 'gaussian', parameters='last_layer')\np.save('m')\n"
    printed = []
    for steps in (fit, "p = dubiety.load('m', net)\n"):
        (tmp_path / "script.py").write_text(make + steps + "print(p.predict([[1.0]]).mean.item())")
        printed.append(float(subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path)))
    assert printed[0] == printed[1] == pytest.approx(9, abs=0.1)


def predictions(name):
    x, y = (part.numpy() for part in sine(60))
    model = BayesianRegressor(short(name), hidden=8, effort="quick").fit(x, y)
    return model, model.predict(x, return_std=True)


def test_threads_do_not_disturb_each_other():
    with untouched(nn.Identity()), ThreadPoolExecutor(4) as pool:
        together = list(pool.map(predictions, METHODS))
    for name, (_, found) in zip(METHODS, together, strict=True):
        np.testing.assert_allclose(found, predictions(name)[1], rtol=1e-5)


@pytest.mark.parametrize("name", ["laplace", "dropout", "vi", "ensemble"])
def test_threads_can_share_a_posterior(name):
    net, x, y, likelihood = CASES["attention"](40)
    posterior = dubiety.fit(
        net, (x, y), likelihood, method=short(name, epochs=2, draws=4, members=4)
    )
    fresh = copy.deepcopy(posterior)
    with untouched(net), ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: fresh.predict(x).probs, range(8)))
    torch.testing.assert_close(found, [posterior.predict(x).probs] * 8)


@pytest.mark.slow
def test_joblib_fits_and_ships_estimators():
    x, y = (part.numpy() for part in sine(60))
    model = BayesianRegressor(BRIEF, effort="quick")
    with joblib.Parallel(2, max_nbytes=100) as parallel:  # so that arrays arrive read-only
        fitted = parallel(joblib.delayed(model.fit)(x, y) for _ in range(2))
        found = parallel(joblib.delayed(each.predict)(x) for each in fitted)
    np.testing.assert_allclose(found, [model.fit(x, y).predict(x)] * 2, atol=1e-6)


def test_a_callers_autocast_changes_nothing():
    net, (x, y) = nn.Sequential(nn.Linear(1, 8), nn.LayerNorm(8), nn.Linear(8, 1)), sine(40)

    def results():
        posterior = dubiety.fit(net, (x, y), "gaussian", method=short("ensemble"))
        return posterior.predict(x).std, posterior.sample_weights(2)

    expected = results()
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(results(), expected, rtol=0, atol=0)
