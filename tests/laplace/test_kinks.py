"""Bands where ReLUs bend."""

import pytest
import torch
from support import mlp
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import dubiety
from dubiety import priors
from dubiety.methods import Laplace


class Bent(nn.Module):
    """Two units bend at nearly one place, between training rows."""

    def __init__(self, activation):
        super().__init__()
        self.first, self.last, self.activation = nn.Linear(1, 2), nn.Linear(2, 1), activation
        self.first.weight.data.fill_(1)
        self.first.bias.data = torch.tensor([-0.002, 0.002])
        self.last.weight.data.fill_(1)

    def forward(self, x):
        return self.last(self.activation(self.first(x)))


def fitted(activation, **options):
    net, x = Bent(activation).double(), torch.linspace(-1, 1, 100).double()[:, None]
    y = net(x).detach() + 0.05 * torch.randn(100, 1)
    method = Laplace(structure="full")
    return net, dubiety.fit(net, (x, y), "gaussian", method=method, pretrained=True, **options)


@pytest.mark.parametrize(
    "activation",
    [nn.ReLU(), nn.ReLU(True), torch.relu, lambda z: [z.relu_(), z][1], nn.LeakyReLU(0.2)],
    ids=["module", "in place", "function", "result unused", "leaky"],
)
def test_a_band_has_no_spike_between_two_kinks(activation):
    net, posterior = fitted(activation)
    grid = torch.linspace(-0.05, 0.05, 201).double()[:, None]
    p = posterior.predict(grid)
    assert p.epistemic_std.max() < 0.04
    assert (p.epistemic_std.diff(dim=0).abs() < 0.02 * p.epistemic_std[1:]).all()
    torch.testing.assert_close(p.mean, net(grid).detach())
    variances = posterior.covariance(grid[::50])[:, 0, :, 0].diag()
    torch.testing.assert_close(variances, p.epistemic_std[::50, 0] ** 2)


def test_a_stated_prior_keeps_the_exact_jacobian():
    posterior = fitted(nn.ReLU(), prior=priors.Normal())[1]
    assert posterior.predict(torch.zeros(1, 1)).epistemic_std > 0.5


def test_a_checkpointed_relu_is_left_exact():
    assert not fitted(lambda z: checkpoint(functional.relu, z, use_reentrant=False))[1].widths


def test_a_rounded_prediction_has_the_right_slopes_and_is_saved(tmp_path):
    net, x = mlp(2, 4, 3, 1, activation=nn.ReLU).double(), torch.randn(30, 2).double()
    posterior = dubiety.fit(net, (x, x[:, 0]), "gaussian", method="laplace", pretrained=True)
    assert len(posterior.widths) == 2

    def results(x):
        p = posterior.predict(x)
        return p.mean, p.std, posterior.sample_functions(x, 2)

    assert torch.autograd.gradcheck(results, x[:3].clone().requires_grad_(), fast_mode=True)
    posterior.save(tmp_path / "net.dub")
    torch.testing.assert_close(
        dubiety.load(tmp_path / "net.dub", net).predict(x).std, results(x)[1]
    )
