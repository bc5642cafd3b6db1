import json
import os

import pytest
import safetensors.torch
import torch
from support import BRIEF, mlp, sine
from torch import nn

import dubiety
from dubiety import DubietyError


@pytest.fixture(scope="module")
def posterior():
    return dubiety.fit(mlp(1, 4, 1), sine(20), "student_t", method=BRIEF, effort="quick")


@pytest.fixture
def path(posterior, tmp_path):
    posterior.save(tmp_path / "net.dub")
    return tmp_path / "net.dub"


def test_fixed_weights_come_from_the_file_and_the_module_is_left_alone(tmp_path):
    x, y = sine(20)
    posterior = dubiety.fit(
        mlp(1, 4, 1), (x, y), "gaussian", method=BRIEF, parameters="last_layer", effort="quick"
    )
    posterior.save(tmp_path / "net.dub")
    fresh = mlp(1, 4, 1)
    before = fresh(x)
    assert torch.equal(
        dubiety.load(tmp_path / "net.dub", fresh).predict(x).std, posterior.predict(x).std
    )
    assert torch.equal(fresh(x), before)


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (mlp(1, 5, 1), r"0.bias is \(5,\) here and \(4,\) there"),
        (mlp(1, 4, 1, bias=False), "0.bias is absent here"),
        (mlp(1, 4, 1, activation=nn.ReLU), "computes another function"),
        (None, "needs its network"),
    ],
)
def test_a_wrong_network_is_refused(path, net, message):
    with pytest.raises(DubietyError, match=message):
        dubiety.load(path, net)


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_cut_file_is_refused(path, length):
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(DubietyError, match="cut short"):
        dubiety.load(path, mlp(1, 4, 1))


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (None, "not a dubiety model file"),
        ({"version": 99, "tree": None}, "Upgrade dubiety"),
        ({"version": 1, "tree": {"class": "Popen", "fields": {}}}, "not a dubiety model file"),
    ],
)
def test_foreign_files_are_refused(path, header, message):
    safetensors.torch.save_file({}, path, header and {"dubiety": json.dumps(header)})
    with pytest.raises(DubietyError, match=message):
        dubiety.load(path)


def test_missing_places_are_named(posterior, tmp_path):
    for act in (dubiety.load, posterior.save):
        with pytest.raises(DubietyError, match="nowhere") as refusal:
            act(tmp_path / "nowhere" / "net.dub")
        assert isinstance(refusal.value, FileNotFoundError)


@pytest.mark.parametrize(
    ("failure", "seen"),
    [(OSError(28, "No space left"), DubietyError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failed_save_leaves_the_old_file_whole(posterior, path, monkeypatch, failure, seen):
    path.write_bytes(b"old")

    def fail(descriptor):
        raise failure

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(seen):
        posterior.save(path)
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_saving_keeps_a_files_permissions(posterior, path):
    path.chmod(0o600)
    posterior.save(path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_no_training_row_is_saved(posterior, path):
    assert posterior.predictor.network.example[0].numpy().tobytes() not in path.read_bytes()
