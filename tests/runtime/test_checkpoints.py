import subprocess
import sys
import time

import pytest
import torch
from architectures import CASES, Net
from support import mlp, resumes_exactly, short, sine
from torch import nn

import dubiety
from dubiety import DubietyError
from dubiety.data import stream
from dubiety.fitting import METHODS
from dubiety.methods import VI, Laplace

VARIANTS = {name: short(name) for name in METHODS if name != "nngp"}
VARIANTS["laplace"] = Laplace(epochs=400)
VARIANTS |= {"full": VI("full", epochs=40), "local": VI(estimator="local", epochs=40)}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_resumed_fit_is_the_unbroken_one(name, monkeypatch, tmp_path):
    net, (x, y), method = mlp(1, 6, 1, activation=nn.ReLU), sine(40), VARIANTS[name]
    resumes_exactly(monkeypatch, tmp_path, net, (x, y), "gaussian", x, method=method)


@pytest.mark.parametrize(
    ("kind", "name"), [("convolution", "ensemble"), ("convolution", "vi"), ("attention", "dropout")]
)
def test_with_batch_norm_and_dropout(kind, name, monkeypatch, tmp_path):
    (net, x, y, likelihood), method = CASES[kind](30), short(name, batch_size=8, epochs=8)
    resumes_exactly(monkeypatch, tmp_path, net, (x, y), likelihood, x, method=method)


@pytest.mark.parametrize("name", ["sghmc", "full", "kronecker"])
def test_within_a_pass_over_a_stream(name, monkeypatch, tmp_path):
    monkeypatch.setattr(stream, "WINDOW_ROWS", 32)
    net, (x, y) = mlp(1, 50, 50, 1) if name != "full" else mlp(1, 5, 1), sine(600)
    data = list(zip(x.split(8), y.split(8), strict=True))
    method = short(name, epochs=1, batch_size=8) if name == "sghmc" else Laplace(structure=name)
    resumes_exactly(monkeypatch, tmp_path, net, data, "gaussian", x, method=method, pretrained=True)


def test_a_new_random_start_does_not_matter(tmp_path):
    options = {"method": short("vi"), "checkpoint": tmp_path / "fit"}
    first, again = (dubiety.fit(mlp(1, 4, 1), sine(30), "gaussian", **options) for _ in range(2))
    assert torch.equal(first.predict([[0.0]]).mean, again.predict([[0.0]]).mean)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"data": sine(30, seed=1)}, "data"),
        ({"model": mlp(1, 4, 1)}, "network"),
        ({"seed": 1}, "seed"),
        ({"method": "map"}, "method"),
    ],
)
def test_another_fits_checkpoint_is_refused_and_kept(changes, cause, tmp_path):
    options = {"model": mlp(1, 4, 1), "data": sine(30), "likelihood": "gaussian"}
    options |= {"method": short("vi"), "pretrained": True, "checkpoint": tmp_path / "fit"}
    dubiety.fit(**options)
    before = (tmp_path / "fit").read_bytes()
    with pytest.raises(DubietyError, match=f"differs in: {cause}\\."):
        dubiety.fit(**options | changes)
    assert (tmp_path / "fit").read_bytes() == before


def test_a_model_file_is_not_overwritten(tmp_path):
    arguments = (mlp(1, 1), sine(30), "gaussian")
    dubiety.fit(*arguments, method=short("map")).save(tmp_path / "net.dub")
    with pytest.raises(DubietyError, match="is not a checkpoint"):
        dubiety.fit(*arguments, checkpoint=tmp_path / "net.dub")


SCRIPT = """
import sys, torch, dubiety
net, x = torch.nn.Linear(1, 1), torch.linspace(-1, 1, 50)[:, None]
method = dubiety.methods.SGLD(epochs=8000)
options = {"method": method, "checkpoint": sys.argv[1], "checkpoint_seconds": 0.05}
print(dubiety.fit(net, (x, x.sin()), "gaussian", **options).sample_weights(3))
"""


@pytest.mark.slow
def test_a_killed_process_resumes(tmp_path):
    script, path = "import torch; torch.manual_seed(0)" + SCRIPT, tmp_path / "fit"
    with subprocess.Popen([sys.executable, "-c", script, path], stdout=subprocess.PIPE) as process:
        while process.poll() is None and not (path.exists() and path.stat().st_size > 20_000):
            time.sleep(0.01)
        process.kill()
        assert not process.stdout.read()
    resumed = subprocess.check_output([sys.executable, "-c", SCRIPT, path])
    assert resumed == subprocess.check_output([sys.executable, "-c", script, tmp_path / "other"])


def test_a_changed_forward_pass_is_refused(tmp_path):
    def fit(activation):
        net = Net(lambda m, x: m.b(activation(m.a(x))), a=nn.Linear(1, 4), b=nn.Linear(4, 1))
        dubiety.fit(net, sine(30), "gaussian", method=short("vi"), checkpoint=tmp_path / "fit")

    fit(torch.tanh)
    with pytest.raises(DubietyError, match="computes another function"):
        fit(torch.relu)
