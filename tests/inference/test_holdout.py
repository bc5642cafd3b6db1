import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import mlp, model_of, sine

from dubiety import likelihoods, priors
from dubiety.data import Data, as_rows, stream
from dubiety.inference import holdout
from dubiety.inference.method import Run
from dubiety.model.build import build_model
from dubiety.runtime import randomness
from dubiety.runtime.progress import Progress

LABELS = st.lists(st.integers(0, 9), min_size=1, max_size=60).map(np.array)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(LABELS, st.integers(2, 6))
def test_folds_share_each_class_and_leave_out_those_seen_once(classes, count):
    folds = holdout.folds(len(classes), count, 0, classes=classes)
    counts = np.array([np.bincount(classes[fold], minlength=10) for fold in folds])
    sizes = np.bincount(classes, minlength=10)
    assert (counts.sum(0) == sizes * (sizes > 1)).all()
    assert np.ptp(counts, axis=0).max() <= 1


@settings(derandomize=True, max_examples=40, deadline=None)
@given(LABELS, st.integers(2, 6))
def test_no_group_is_split(groups, count):
    folds = holdout.folds(len(groups), count, 0, groups=groups)
    assert sorted(np.concatenate(folds)) == list(range(len(groups)))
    assert sum(len(set(groups[fold])) for fold in folds) == len(set(groups))
    assert np.ptp([len(fold) for fold in folds]) <= np.bincount(groups).max()


@torch.no_grad()
def test_a_split_loses_no_row_and_prefers_the_users_rows():
    model, generator = model_of(mlp(1, 3, 1), *sine(50)), randomness.seeded(0)
    kept, held = holdout.split(model, Run(generator, Progress(False)))
    assert len(held) == 10
    assert torch.equal(torch.cat([kept.data.y, held.y]).sort(0)[0], model.data.y.sort(0)[0])
    kept, given = holdout.split(model, Run(generator, Progress(False), validation=held))
    assert kept is model
    assert torch.equal(given.y, held.y)


@torch.no_grad()
def test_streamed_rows_are_held_out_by_their_weight(monkeypatch):
    monkeypatch.setattr(stream, "WINDOW_ROWS", 200)
    x, y = sine(400)
    rows = as_rows(list(zip(x.split(50), y.split(50), strict=True)), 0)
    model = build_model(mlp(1, 3, 1), rows, likelihoods.Gaussian(), priors.Hierarchical())
    assert not isinstance(model.data, Data)
    kept, held = holdout.split(model, Run(randomness.seeded(0), Progress(False)), masking=True)
    whole = kept.data.whole()
    masked = whole.y[whole.weight == 0]
    assert 55 < len(masked) < 105
    assert torch.isin(held.y, masked).all()
