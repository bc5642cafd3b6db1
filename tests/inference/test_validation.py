import copy

import pandas as pd
import pytest
import torch
from support import mlp, short, sine, untouched
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import dubiety
from dubiety.fitting import METHODS


def labelled(rows):
    x = torch.randn(rows, 6)
    return x, torch.multinomial((1.5 * x[:, :3]).softmax(1), 1)[:, 0]


def snapshots(x, y, count=3):
    net = nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 3))
    adam, kept = torch.optim.Adam(net.parameters(), 0.03), []
    for _ in range(count):
        for _ in range(40):
            adam.zero_grad()
            cross_entropy(net(x), y).backward()
            adam.step()
        kept.append(copy.deepcopy(net).eval())
    return kept


def test_trained_networks_are_the_draws_with_their_own_statistics(tmp_path):
    (x, y), new = labelled(100), labelled(9)[0]
    nets = snapshots(x, y)
    with untouched(nets[0]), untouched(nets[1]):
        dubiety.fit(nets, (x, y), "categorical", pretrained=True).save(tmp_path / "m.dub")
    expected = torch.stack([net(new).softmax(1) for net in nets]).mean(0)
    found = dubiety.load(tmp_path / "m.dub", nets[2]).predict(new).probs
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (lambda net: net, "same weights"),
        (lambda net: mlp(1, 5, 1), "Network 2 is unlike the first"),
        (lambda net: mlp(1, 4, 1, activation=nn.ReLU), "another function"),
    ],
)
def test_networks_that_make_no_ensemble_are_refused(other, cause):
    net = mlp(1, 4, 1)
    with pytest.raises(dubiety.DubietyError, match=cause):
        dubiety.fit([net, other(net)], sine(20), "gaussian", pretrained=True)


def test_validation_rows_mend_an_overtrained_network():
    train, held, (x, y) = labelled(100), labelled(600), labelled(2000)
    nets, loader = snapshots(*train), DataLoader(TensorDataset(*held), batch_size=50)
    posterior = dubiety.fit(nets, train, "categorical", pretrained=True, validation=loader)
    losses = posterior.validation_loss
    assert losses["plain"] == pytest.approx(cross_entropy(nets[0](held[0]), held[1]).item(), 1e-4)
    assert losses["posterior"] == pytest.approx(
        -posterior.predict(held[0]).log_prob(held[1]).mean()
    )
    raw = posterior.with_calibration().predict(x).log_prob(y).mean()
    assert posterior.predict(x).log_prob(y).mean() > 0.7 * raw
    assert "the plain network has" in posterior.summary()


def test_validation_columns_are_matched_by_name_and_scored_in_the_users_units():
    def table(rows, noise):
        frame = pd.DataFrame(torch.randn(rows, 2).numpy(), columns=["a", "b"])
        return frame, 500 * (frame["a"].to_numpy() + noise * torch.randn(rows).numpy())

    (new, y), options = table(500, 0.4), {"method": short("map", epochs=300)}
    posterior = dubiety.fit(
        nn.Linear(2, 1), table(200, 0.1), "gaussian", validation=(new[["b", "a"]], y), **options
    )
    p = posterior.predict(new)
    assert p.std.mean() == pytest.approx(200, rel=0.1)
    assert posterior.validation_loss["posterior"] == pytest.approx(
        -p.log_prob(y).mean().item(), 1e-4
    )
    with pytest.raises(dubiety.DubietyError, match=r"In validation.*'b'"):
        dubiety.fit(nn.Linear(2, 1), table(20, 0.1), "gaussian", validation=(new[["a"]], y))


def test_a_checkpoint_belongs_to_its_validation_rows(tmp_path):
    net, options = mlp(1, 3, 1), {"method": short("map"), "checkpoint": tmp_path / "fit"}
    dubiety.fit(net, sine(20), "gaussian", validation=sine(9, seed=1), **options)
    with pytest.raises(dubiety.DubietyError, match="differs in: validation"):
        dubiety.fit(net, sine(20), "gaussian", validation=sine(9, seed=2), **options)


@pytest.mark.parametrize("name", METHODS)
def test_every_method_takes_its_noise_from_validation_rows(name):
    net, held = mlp(1, 8, 1, activation=nn.ReLU), sine(300, noise=2, seed=1)
    options = {"method": short(name), "effort": "quick", "validation": held}
    p = dubiety.fit(net, sine(40), "gaussian", **options).predict(held[0])
    assert (p.mean - held[1]).square().mean().sqrt() == pytest.approx(p.std.mean().item(), rel=0.15)
