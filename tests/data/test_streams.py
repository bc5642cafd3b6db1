import math
import random
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
from architectures import tagger, tokens
from support import LinearProblem, mlp, short, sine, untouched
from torch.utils import data as loading
from torch.utils.data import DataLoader, Dataset, IterableDataset

import dubiety
from dubiety import DubietyError, metrics
from dubiety.data import as_rows, stream
from dubiety.fitting import METHODS
from dubiety.methods import SGHMC, VI, Laplace


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(stream, "WINDOW_ROWS", 64)


class Rows(Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.x[row], self.y[row]


class OneByOne(IterableDataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        return zip(self.x, self.y, strict=True)


def batches(x, y):
    return list(zip(x.split(17), y.split(17), strict=True))


FORMS = {
    "loader": lambda x, y: DataLoader(Rows(x, y), 10, shuffle=True, drop_last=True),
    "iterable dataset": lambda x, y: DataLoader(OneByOne(x, y), 10, drop_last=True),
    "list": batches,
    "generator": lambda x, y: (batch for batch in batches(x, y)),
}


@pytest.mark.parametrize("form", FORMS)
def test_laplace_on_a_stream_is_exact(form):
    problem = LinearProblem(rows=333)
    with untouched(problem.net):
        posterior = problem.fit(Laplace(epochs=2), FORMS[form](problem.x, problem.y))
    assert "333 rows, streamed" in posterior.summary()
    assert posterior.log_evidence == pytest.approx(problem.log_evidence)


@pytest.mark.parametrize("form", FORMS)
def test_sorted_rows_still_come_in_fair_batches(form):
    y = torch.arange(2560.0)
    rows = as_rows(FORMS[form](y[:, None], y), 0)
    seen = [batch.y for seed in range(4) for batch in rows.shuffled(16, seed)]
    assert torch.cat(seen).mean().item() == pytest.approx(1280, rel=0.03)
    assert rows.sample.y.mean().item() == pytest.approx(1280, rel=0.2)
    last = torch.stack([[*rows.shuffled(16, seed)][-1].y.mean() for seed in range(12)])
    assert last.mean() < 0.75 * 2560


@pytest.mark.parametrize("name", METHODS)
def test_every_method_takes_a_stream(name):
    net, (x, y) = mlp(1, 4, 1, activation=torch.nn.ReLU), sine(150)
    method = short(name, epochs=3, warmup=16, max_steps=2, thinning=1)
    posterior = dubiety.fit(net, batches(x, y), "gaussian", method=method, effort="quick")
    assert metrics.rmse(posterior.predict(x), y) < 1.5


@pytest.mark.slow
@pytest.mark.parametrize("method", [VI("full", batch_size=32), SGHMC(batch_size=32)], ids=repr)
def test_minibatch_methods_find_the_posterior_of_a_stream(method):
    problem = LinearProblem(rows=300)
    z = problem.whitened(problem.fit(method, batches(problem.x, problem.y)), 2000)
    assert z.mean(0).abs().max() < 0.4
    assert (z.std(0) - 1).abs().max() < 0.3


@pytest.mark.parametrize("once", [False, True])
def test_the_rows_are_never_all_held(once, monkeypatch):
    alive, most, original = weakref.WeakValueDictionary(), [0], dubiety.data.Data.__init__

    def watched(self, x, y, *others, **named):
        original(self, x, y, *others, **named)
        alive[id(y)] = y
        held = {
            t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in alive.values()
        }
        most[0] = max(most[0], sum(held.values()) // 4)

    class Source:
        def __iter__(self):
            return (sine(32, seed=seed) for seed in range(200))

    monkeypatch.setattr(dubiety.data.Data, "__init__", watched)
    data = iter(Source()) if once else Source()
    dubiety.fit(mlp(1, 4, 1), data, "gaussian", method=short("vi", epochs=1))
    assert 64 < most[0] < 6400 / 4


@pytest.mark.slow
def test_auto_takes_minibatches_of_a_stream():
    posterior = dubiety.fit(mlp(1, 8, 1), batches(*sine(400)), "gaussian", effort="quick")
    x, y = sine(500, seed=1)
    assert posterior.notes["method"] == "sghmc"
    assert metrics.rmse(posterior.predict(x), y) < 0.15


@pytest.mark.parametrize(
    "sampler",
    [
        loading.SubsetRandomSampler(range(200)),
        loading.RandomSampler(range(200)),
        loading.WeightedRandomSampler([3, 1] * 100 + [0] * 100, 50),
    ],
)
def test_a_samplers_rows_count_once_each(sampler):
    x, y = sine(300)
    assert torch.equal(as_rows(DataLoader(Rows(x, y), 10, sampler=sampler), 0).whole().y, y[:200])


def test_augmentation_is_seeded_and_leaves_the_generators_alone():
    class Jittered(Rows):
        def __getitem__(self, row):
            return self.x[row] + random.random() + np.random.rand() + torch.rand(1), self.y[row]

    with untouched(torch.nn.Identity()):
        first, again, other = (as_rows(Jittered(*sine(200)), s).fingerprint() for s in (0, 0, 9))
    assert first == again != other


def test_frames_keep_their_columns():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["a", "b"])
    parts = [frame[:100], frame[100:][["b", "a"]]]
    data = [(part, 3 * part["a"] + part["a"] % 0.1) for part in parts]
    posterior = dubiety.fit(mlp(2, 1), data, "gaussian", method="laplace", effort="quick")
    found = posterior.predict(pd.DataFrame({"b": [0.0], "a": [1.0]})).mean
    assert found.item() == pytest.approx(3.05, abs=0.05)


def test_rows_that_all_differ_in_length_are_refused():
    data = [(torch.randn(1, n, 1), torch.randn(1, n)) for n in range(2, 60)]
    with pytest.raises(DubietyError, match="same shape"):
        dubiety.fit(mlp(1, 1), data, "gaussian")


@pytest.mark.parametrize("name", ["laplace", "vi", "sghmc"])
def test_batches_may_differ_in_length(name):
    case, xs = tagger(2), [tokens(10, length) for length in (3, 5, 4, 5)]
    method, options = short(name, epochs=30), {"pretrained": name == "laplace"}
    ragged = dubiety.fit(
        case.net, [(x, x % 2) for x in xs], "categorical", method=method, **options
    )
    x = torch.cat([torch.nn.functional.pad(x, (0, 5 - x.shape[1])) for x in xs])
    y = (x % 2).where(x > 0, -100)
    if name == "laplace":
        padded = dubiety.fit(case.net, (x, y), "categorical", method=method, **options)
        assert ragged.log_evidence == pytest.approx(padded.log_evidence, rel=1e-3)
    else:
        assert metrics.accuracy(ragged.predict(x), y) > 0.7


def test_a_bad_row_is_named_by_its_place_in_the_stream():
    x, y = sine(200)
    y[150] = math.nan
    with pytest.raises(DubietyError, match=r"y holds NaN .* row 150"):
        dubiety.fit(mlp(1, 1), batches(x, y), "gaussian")


def test_a_source_that_runs_dry_is_refused():
    class Once:
        left = iter(batches(*sine(200)))

        def __iter__(self):
            yield from self.left

    with pytest.raises(DubietyError, match="200 rows when first read, and 0 later"):
        dubiety.fit(mlp(1, 1), Once(), "gaussian")
