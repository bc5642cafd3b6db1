import copy

import pytest
import torch
from support import mlp, sine
from torch import nn
from torch.nn import functional

import dubiety
from dubiety.methods import Dropout


class Around(nn.Module):
    """Linear layers on either side of `middle`, which sees sequences ``(rows, 2, 4)``."""

    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(1, 8), middle, nn.Linear(8, 1)

    def forward(self, x):
        middle = self.middle(self.first(x).view(-1, 2, 4))
        return self.last((middle[0] if isinstance(middle, tuple) else middle).reshape(-1, 8))


class Guarded(nn.Module):
    def forward(self, x):
        return functional.dropout(x, 0.3) if self.training else x


NETWORKS = {
    "module": (lambda: nn.Dropout(0.3, inplace=False), True),
    "channels": (lambda: nn.Dropout1d(0.3), True),
    "always on": (lambda: lambda x: functional.dropout(x, 0.3), True),
    "never on": (lambda: lambda x: functional.dropout(x, p=0.3, training=False), True),
    "guarded": (Guarded, True),
    "batch norm": (lambda: nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(0.3)), True),
    "rows second": (lambda: lambda x: functional.dropout(x.transpose(0, 1)).transpose(0, 1), False),
    "alpha": (lambda: nn.AlphaDropout(0.3), False),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), True),
    "recurrent": (lambda: nn.LSTM(4, 4, 2, dropout=0.3, batch_first=True), False),
}


@pytest.mark.parametrize("kind", NETWORKS)
def test_a_networks_own_dropout_gives_functions(kind, tmp_path):
    (make, shared), (x, y) = NETWORKS[kind], sine(12)
    net = Around(make())
    before, outside = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    posterior = dubiety.fit(net, (x, y), "gaussian", method=Dropout(epochs=5, draws=8))
    p = posterior.predict(x)
    assert torch.equal(torch.get_rng_state(), outside)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert posterior.shared == shared
    assert p.epistemic_std.min() > 1e-4
    torch.testing.assert_close(posterior.predict(x[[7, 2]]).std, p.std[[7, 2]])
    posterior.save(tmp_path / "net.dub")
    assert torch.equal(dubiety.load(tmp_path / "net.dub", Around(make())).predict(x).std, p.std)


def test_trained_weights_give_the_moments_of_ordinary_dropout():
    net = nn.Sequential(nn.Linear(1, 6), nn.BatchNorm1d(6), nn.Dropout(0.25), nn.Linear(6, 1))
    x, y = sine(10)
    net(3 * x + 1)  # statistics that differ from those of the data
    posterior = dubiety.fit(net, (x, y), "gaussian", method="dropout", pretrained=True)
    drawn = posterior.sample_functions(x, 1500)
    with torch.no_grad():
        std = ((net.eval()[:2](x) * net[3].weight).square().sum(1) / 3).sqrt()
        assert ((drawn.mean(0) - net(x)[:, 0]) / std).abs().max() < 0.1
    torch.testing.assert_close(drawn.std(0), std, rtol=0.08, atol=0)


def test_columns_are_dropped_whole_at_the_learned_rate():
    net = nn.Sequential(mlp(1, 20, 20, activation=nn.ReLU), nn.Dropout(0.0), nn.Linear(20, 1))
    posterior = dubiety.fit(net, sine(60, noise=0.4), "gaussian", method=Dropout(epochs=400))
    drawn, rate = posterior.sample_weights(4000)["0.2.weight"], posterior.rates["0.2.weight"]
    dropped = drawn == 0
    assert torch.equal(dropped.any(1), dropped.all(1))
    assert dropped.float().mean().item() == pytest.approx(rate, rel=0.1)
    trained = posterior.predictor.network.layout.unflatten(posterior.weights)["0.2.weight"]
    torch.testing.assert_close(drawn.mean(0), trained, rtol=0.08, atol=0)


def test_more_data_means_less_dropout():
    net, method = mlp(1, 20, 1, activation=nn.ReLU), Dropout(epochs=600, batch_size=600)
    few, many = (
        dubiety.fit(net, sine(rows, noise=0.3), "gaussian", method=method).rates["2.weight"]
        for rows in (30, 600)
    )
    assert few > 3 * many > 0
