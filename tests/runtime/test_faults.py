"""A damaged cache, a full disk and a fork."""

import importlib.util
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from support import mlp, short, sine

import dubiety
from dubiety import DubietyError
from dubiety.data import as_rows

resource = pytest.importorskip("resource")

LOOP = """
from dubiety.runtime.jit import cached
import callee

@cached(calls=[callee])
def loop(x):
    return x + callee.STEP
"""


@contextmanager
def full_disk(room):
    """A block in which a write beyond so many bytes of a file fails."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Imports `loop` afresh, as a new process would."""
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "caller.py").write_text(LOOP)

    def load(step=1):
        (tmp_path / "callee.py").write_text(f"STEP = {step}")
        for name in ("callee", "caller"):
            spec = importlib.util.spec_from_file_location(name, tmp_path / f"{name}.py")
            monkeypatch.setitem(sys.modules, name, importlib.util.module_from_spec(spec))
            spec.loader.exec_module(sys.modules[name])
        return sys.modules["caller"].loop

    return load


def outcome(loop):
    return loop(1), bool(loop.stats.cache_hits)


def test_the_cache_is_used_until_a_called_module_changes(imported):
    assert [outcome(imported(step)) for step in (1, 1, 2)] == [(2, False), (2, True), (3, False)]


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-99], lambda b: b[:300] + bytes(600) + b[900:]]
)
def test_a_damaged_cache_is_made_again(imported, tmp_path, damage):
    imported()(1)
    (entry,) = tmp_path.rglob("*.nb?")
    entry.write_bytes(damage(entry.read_bytes()))
    assert [outcome(imported()) for _ in range(2)] == [(2, False), (2, True)]


def test_a_cache_on_a_full_disk_is_done_without(imported, tmp_path):
    loop = imported()
    with full_disk(100):
        found = loop(1)
    assert found == 2
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_a_model_file_on_a_full_disk_is_refused(tmp_path):
    posterior = dubiety.fit(mlp(1, 4, 1), sine(20), "gaussian", method=short("map"))
    with pytest.raises(DubietyError, match="Cannot write"), full_disk(100):
        posterior.save(tmp_path / "net.dub")
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("room", [100, 400_000])
def test_a_spool_on_a_full_disk_is_refused(room):
    batches = ((torch.zeros(10_000, 1), torch.zeros(10_000)) for _ in range(5))
    with pytest.raises(DubietyError, match="Cannot write"), full_disk(room):
        as_rows(batches, 0)


FORKING = """
import multiprocessing, numpy as np, torch, dubiety

torch.set_num_threads(2)
x = np.random.default_rng(0).normal(size=(3000, 3))
method = dubiety.methods.MCLMC(chains=2, warmup=40, draws=20)
model = dubiety.BayesianRegressor(method, effort="quick").fit(x, x[:, 0])
expected = model.predict(x)

def predict():
    assert np.allclose(model.predict(x), expected, atol=1e-5) and torch.get_num_threads() == 2

child = multiprocessing.get_context("fork").Process(target=predict)
child.start()
child.join()
predict()
raise SystemExit(child.exitcode)
"""


@pytest.mark.slow
def test_a_child_forked_after_a_threaded_fit_predicts():
    threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS"], "2")
    command = [sys.executable, "-W", "ignore", "-c", FORKING]
    with subprocess.Popen(command, env=os.environ | threads, start_new_session=True) as process:
        try:
            assert process.wait(240) == 0
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
