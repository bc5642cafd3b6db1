"""Finite networks beside the infinite-width kernel, and an RBF ensemble beside a process."""

import torch
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from torch import nn

import dubiety
from benchmarks import harness
from dubiety import likelihoods, priors
from dubiety.estimators.networks import dense_network
from dubiety.methods import Ensemble


def widths() -> None:
    """Two hidden ReLU layers. Given the hidden weights, the outputs' covariance is exact."""
    x = torch.randn(8, 2)
    harness.header(
        "width", "relative error of the covariance", "Cauchy: 99th percentile over median"
    )
    for width in (4, 16, 64, 256, 1024):
        std, net, errors = (2 / width) ** 0.5, dense_network([2, width, width, 1], "relu"), []
        data, noise = (x / std, x[:, 0]), likelihoods.Gaussian(1.0)
        process = dubiety.fit(net, data, noise, prior=priors.Normal(std), method="nngp")
        kernel = process.kernel(x / std)
        for _ in range(100):
            for parameter in net.parameters():
                nn.init.normal_(parameter, std=std)
            hidden = net[:-1](x / std).detach()
            errors.append((std**2 * (1 + hidden @ hidden.T) - kernel).norm() / kernel.norm())
        shallow = dense_network([2, width, 1], "tanh")
        f = dubiety.sample_prior(shallow, x[:1], priors.Cauchy(), 10_000).abs()
        error = torch.stack(errors).square().mean().sqrt()
        harness.row([width, float(error), float(f.quantile(0.99) / f.median())])


class Radial(nn.Module):
    """Fixed bumps of width 0.5 on [-6, 6], under a linear layer."""

    def __init__(self, bias: bool) -> None:
        super().__init__()
        self.out = nn.Linear(25, 1, bias)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.out((-2 * (x - torch.linspace(-6, 6, 25)) ** 2).exp())


def radial() -> None:
    """The data lie in [-3, 3]. The process has the same prior where the bumps reach."""
    x, probes = 6 * torch.rand(100, 1) - 3, torch.tensor([[0.0], [5.0], [20.0]])
    y, noise = x.sin() + 0.1 * torch.randn(100, 1), likelihoods.Gaussian(0.1)
    harness.header("epistemic std", "among the data", "among unused bumps", "beyond every bump")
    for name, anchored, bias in (
        ("plain", False, False),
        ("anchored", True, False),
        ("anchored, with an output bias", True, True),
    ):
        method = Ensemble(anchored=anchored)
        posterior = dubiety.fit(
            Radial(bias), (x, y), noise, method=method, prior=priors.Normal(0.5)
        )
        harness.row([name, *(f"{v:.3f}" for v in posterior.predict(probes).epistemic_std[:, 0])])
    kernel = 0.25 * torch.pi**0.5 * kernels.RBF(0.5**0.5)
    process = GaussianProcessRegressor(kernel, alpha=0.01, optimizer=None).fit(x.double(), y)
    stds = process.predict(probes.double(), return_std=True)[1]
    harness.row(["Gaussian process", *(f"{v:.3f}" for v in stds)])


def run(options: harness.Options) -> None:
    torch.manual_seed(0)
    widths()
    print()
    radial()
