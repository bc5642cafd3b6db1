import pytest
import torch

from dubiety.network.trace import DenseLayer
from dubiety.processes import activations, evidence
from dubiety.processes.kernel import LayerVariances, NNGPKernel

NAMES = ["relu", "erf", "tanh", "gelu", "sigmoid", "elu", "sin"]


def layer(name):
    return DenseLayer("weight", "bias", 2, 2, name)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("correlation", [-0.9, 0.3, 0.97, 1.0])
def test_moments_equal_a_double_integral(name, correlation):
    phi, grid = activations.function(layer(name)), torch.linspace(-7, 7, 501).double()
    weights = (-(grid**2) / 2).exp()
    weights /= weights.sum()
    v = 0.8 * (correlation * grid[:, None] + (1 - correlation**2) ** 0.5 * grid)
    expected = (weights * phi(1.7 * grid)) @ phi(v) @ weights
    left, right, both = torch.tensor([[1.7**2], [0.8**2], [1.7 * 0.8 * correlation]]).double()
    found = activations.cross_moment(layer(name), both[None], left, right)
    assert found.item() == pytest.approx(expected.item(), abs=3e-4)


@pytest.mark.parametrize("name", NAMES)
def test_the_kernel_is_positive_and_agrees_with_its_diagonal(name):
    variances = LayerVariances(*torch.tensor([[1, 3], [2, 1.5]]).double(), torch.ones(3).double())
    kernel, x = (
        NNGPKernel((layer(name), layer(name), layer(None)), variances),
        torch.randn(150, 2).double(),
    )
    matrix = kernel(x, x)
    torch.testing.assert_close(matrix.diagonal(), kernel.diagonals(x)[-1])
    assert torch.linalg.eigvalsh(matrix).min() > -1e-9


@pytest.mark.parametrize("name", ["relu", "erf", "tanh", "gelu"])
def test_the_evidences_gradient_is_right(name):
    x, y = torch.randn(7, 2).double(), torch.randn(2, 7, 3).double()

    def value(v):
        kernel = NNGPKernel(
            (layer(name), layer(name), layer(None)), LayerVariances(v[:2], v[2:4], v[4:7])
        )
        return evidence.log_evidence(kernel(x, x), v[7:], y)

    assert torch.autograd.gradcheck(value, (0.5 + torch.rand(9).double()).requires_grad_())


@pytest.mark.parametrize("name", NAMES)
def test_a_row_of_zeros_without_a_bias_has_a_finite_gradient(name):
    x, v = torch.tensor([[0.0], [1.0]]).double(), torch.ones(3).double().requires_grad_()
    variances = LayerVariances(v[:1], v[1:2], v[2] * torch.tensor([0.0, 1.0]).double())
    NNGPKernel((layer(name), layer(None)), variances)(x, x).sum().backward()
    assert v.grad.isfinite().all()
