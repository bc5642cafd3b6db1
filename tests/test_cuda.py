"""What needs a GPU."""

import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from architectures import CASES
from support import LinearProblem, mlp, resumes_exactly, short, sine, untouched
from torch import nn

import dubiety
from dubiety import metrics
from dubiety.data import stream
from dubiety.fitting import METHODS
from dubiety.methods import MCLMC, NUTS, SGHMC, VI, Laplace

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
GENERAL = [name for name in METHODS if name not in ("pbp", "nngp")]


def network():
    return mlp(1, 8, 1, activation=nn.ReLU).cuda()


@pytest.mark.parametrize("name", METHODS)
def test_every_method_stays_on_the_models_device(name, tmp_path):
    net, (x, y), state = network(), sine(60), torch.cuda.get_rng_state()
    with untouched(net):
        posterior = dubiety.fit(net, (x, y), "gaussian", method=short(name), effort="quick")
        p = posterior.predict(x)
        results = (p.mean, p.std, *p.interval(0.9), p.log_prob(y), p.crps(y), p.sample(2))
        assert all(value.is_cuda and value.isfinite().all() for value in results)
        assert posterior.sample_functions(x, 2).is_cuda
        assert np.isfinite(list(metrics.scores(p, y).values())).all()
    assert torch.equal(state, torch.cuda.get_rng_state())
    posterior.save(tmp_path / "net.dub")
    assert torch.equal(dubiety.load(tmp_path / "net.dub", network()).predict(x).mean, p.mean)
    moved = dubiety.load(tmp_path / "net.dub", network().cpu()).predict(x)
    assert (moved.mean - p.mean.cpu()).abs().max() < 0.3 * p.std.max()


@pytest.mark.filterwarnings("error::UserWarning:torch")
@pytest.mark.parametrize("name", ["laplace", "vi", "mclmc", "dropout", "ensemble", "sghmc"])
@pytest.mark.parametrize("kind", CASES)
def test_every_architecture(kind, name):
    net, x, y, likelihood = CASES[kind](24)
    with untouched(net.cuda()):
        method = short(name, epochs=5, warmup=16)
        p = dubiety.fit(net, (x, y), likelihood, method=method, effort="quick").predict(x)
    assert (p.mutual_information if p.is_classification else p.epistemic_std).max() > 0


@pytest.mark.parametrize("kind", CASES)
def test_laplace_is_as_on_the_cpu(kind):
    net, x, y, likelihood = CASES[kind](24)
    options = {"method": Laplace(structure="kronecker", probes=99), "pretrained": True}
    here, there = (dubiety.fit(net.to(d), (x, y), likelihood, **options) for d in ("cpu", "cuda"))
    assert there.log_evidence == pytest.approx(here.log_evidence, rel=5e-3)


@pytest.mark.parametrize(
    "method",
    [Laplace(), VI("full"), MCLMC(draws=200), NUTS(warmup=150, draws=150), SGHMC(epochs=3000)],
    ids=lambda method: method.name,
)
def test_the_closed_form_is_found(method):
    problem = LinearProblem()
    problem.net.cuda()
    problem.mean, problem.precision = problem.mean.cuda(), problem.precision.cuda()
    z = problem.whitened(problem.fit(method), 2000).cpu()
    assert z.mean(0).abs().max() < 0.25
    assert (z.T.cov() - torch.eye(4)).abs().max() < 0.4


@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize(
    "name", ["map", "ensemble", "vi", "bbb", "alpha", "dropout", "mclmc", "mala", "sgld", "sghmc"]
)
def test_inner_loops_do_not_wait_for_the_device(name, dense):
    net, x, y, likelihood = CASES["convolution"](60)
    net, x, y, likelihood = (network(), *sine(60), "gaussian") if dense else (net, x, y, likelihood)

    def waits(steps):
        method = short(name, epochs=steps, warmup=16, thinning=steps // 4, draws=4, cycles=2)
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                dubiety.fit(net.cuda(), (x, y), likelihood, method=method, effort="quick")
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return [f"{w.filename}:{w.lineno}" for w in heard if "synchroniz" in str(w.message)]

    few, many = waits(100), waits(300)
    assert few
    assert len(many) - len(few) <= 20, pd.Series(many).value_counts().head(5)


@pytest.mark.parametrize("name", ["mclmc", "vi", "sghmc", "ensemble", "nuts"])
def test_a_resumed_fit_is_the_unbroken_one(name, monkeypatch, tmp_path):
    (x, y), options = sine(40), {"method": short(name), "prior": dubiety.priors.Normal(1)}
    resumes_exactly(monkeypatch, tmp_path, network(), (x, y), "gaussian", x, **options)


@pytest.mark.parametrize("name", ["laplace", "sghmc", "mclmc"])
def test_the_last_layer_on_a_stream(name, monkeypatch):
    monkeypatch.setattr(stream, "WINDOW_ROWS", 64)
    x, y = sine(200)
    data, options = list(zip(x.split(20), y.split(20), strict=True)), {"parameters": "last_layer"}
    posterior = dubiety.fit(
        network(), data, "gaussian", method=short(name), effort="quick", **options
    )
    assert metrics.rmse(posterior.predict(x), y) < 0.4


@pytest.mark.parametrize("kind", ["regression", "classification"])
def test_the_estimators_and_the_command(kind, tmp_path):
    x, y = (t.numpy() for t in sine(120))
    frame = pd.DataFrame(
        {
            "x": x[:, 0],
            "y": np.exp(2 * y) if kind == "regression" else np.where(y > 0, "up", "down"),
        }
    )
    frame.to_csv(tmp_path / "t.csv", index=False)
    commands = [
        "fit t.csv --target y --effort quick -o m.dub",
        "predict m.dub t.csv -o out.csv",
        "suggest m.dub t.csv",
        "report t.csv --target y --effort quick --folds 1",
    ]
    script = "import sys\nfrom dubiety.cli import app\n"
    script += "for command in sys.argv[1:]: app(command.split(), standalone_mode=False)"
    arguments = [f"{command} --device cuda" for command in commands]
    subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, check=True)
    here, there = (dubiety.load(tmp_path / "m.dub", device=device) for device in ("cpu", "cuda"))
    assert there.posterior_.predictor.network.device.type == "cuda"
    assert there.score(frame[["x"]], frame["y"]) > 0.8
    scores = (model.predict_dist(frame[["x"]]).log_prob(frame["y"]) for model in (here, there))
    torch.testing.assert_close(*scores, rtol=0, atol=1e-3)


@pytest.mark.parametrize("kind", ["amounts", "counts", "levels", "exposed", "censored", "several"])
def test_every_shape_of_target_is_as_on_the_cpu(kind, tmp_path):
    g = np.random.default_rng(0)
    x, given, exposure = g.normal(size=(300, 1)), {}, None
    counts = g.poisson(np.exp(x[:, 0] / 2))
    y = {"counts": counts, "levels": np.array([1, 2, 50])[counts.clip(0, 2)]}.get(
        kind, g.gamma(counts)
    )
    if kind == "several":
        y = np.c_[y, counts]
    elif kind == "exposed":
        given["exposure"] = exposure = g.uniform(0.5, 1, 300)
    elif kind == "censored":
        given["censored"] = g.random(300) < 0.1
    model = dubiety.BayesianRegressor(short("mclmc"), 6, "quick", device="cuda")
    model.fit(x, y, g.uniform(1, 2, 300), **given).save(tmp_path / "m.dub")
    there, here = (
        m.predict_dist(x, exposure=exposure) for m in (model, dubiety.load(tmp_path / "m.dub"))
    )
    for result in (lambda p: p.mean, lambda p: p.std, lambda p: p.log_prob(y), lambda p: p.crps(y)):
        torch.testing.assert_close(result(there), result(here), rtol=2e-2, atol=1e-2)
    assert there.sample(3).shape[1:] == there.quantile(0.3).shape == y.shape


@pytest.mark.parametrize("name", ["mclmc", "laplace", "vi"])
@pytest.mark.parametrize(
    "likelihood", ["negative_binomial", lambda f: torch.distributions.Poisson(f[:, 0].exp())]
)
def test_weighted_counts_and_a_function(name, likelihood):
    x = torch.randn(200, 1)
    y, weight = torch.poisson(x[:, 0].exp()), torch.rand(200)
    posterior = dubiety.fit(
        nn.Linear(1, 1).cuda(),
        (x, y),
        likelihood,
        method=name,
        sample_weight=weight,
        effort="quick",
    )
    p = posterior.predict([[1.0]])
    assert p.mean.item() == pytest.approx(np.e, abs=0.6)
    assert all(value.is_cuda for value in (*p.interval(0.9), p.crps([2]), p.sample(2)))


def test_a_thorough_fit():
    x, y = (t.numpy() for t in sine(150))
    model = dubiety.BayesianRegressor(hidden=8, effort="thorough", device="cuda").fit(x, y)
    assert model.score(x, y) > 0.95
