import pytest
import torch
from support import mlp
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from dubiety import DubietyError
from dubiety.network import Network


class Custom(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.c, self.b, self.a = nn.Linear(4, 1), nn.Linear(4, 4), nn.Linear(3, 4)
        self.steps = forward

    def forward(self, x):
        return self.steps(self, x)


DENSE = {
    "functional": lambda m, x: m.c(functional.silu(m.b(m.a(x).relu_()))).squeeze(-1),
    "reshaped": lambda m, x: m.c(torch.tanh(m.a(x.view(x.size(0), -1)))),
    "dropout left on": lambda m, x: m.c(functional.dropout(m.a(x), 0.5)),
}
OTHER = {
    "residual": lambda m, x: m.c((h := m.a(x)) + m.b(h).relu()),
    "called twice": lambda m, x: m.c(m.b(m.b(m.a(x)).tanh())),
    "approximate gelu": lambda m, x: m.c(functional.gelu(m.a(x), approximate="tanh")),
    "clipped far away": lambda m, x: m.c(m.a(x).relu()).clamp(-1e3, 1e3),
    "branch on values": lambda m, x: m.c(m.a(x).relu() if x.abs().max() < 1e3 else m.a(x)),
    "checkpointed": lambda m, x: m.c(
        checkpoint(lambda h: m.b(h).sin(), m.a(x), use_reentrant=False)
    ),
}


@pytest.mark.parametrize("name", [*DENSE, *OTHER])
def test_gradients_equal_the_modules_own(name):
    net, x = Custom((DENSE | OTHER)[name]), torch.randn(20, 3)
    network = Network(net, x)
    assert network.is_compiled == (name in DENSE)
    weights = network.initialise(2, torch.Generator())
    outputs, pull = network.vjp(weights, x)
    found = pull(outputs)
    if name == "dropout left on":
        net.steps = lambda m, x: m.c(m.a(x))
    for vector, gradient in zip(weights, found, strict=True):
        nn.utils.vector_to_parameters(vector, net.parameters())
        loss = net(x).square().sum() / 2
        expected = torch.autograd.grad(loss, list(net.parameters()), materialize_grads=True)
        torch.testing.assert_close(gradient, nn.utils.parameters_to_vector(expected))


def test_a_hook_keeps_a_network_off_the_kernel():
    net = mlp(3, 4, 1)
    net[0].register_forward_hook(lambda module, inputs, output: output.clamp(max=100))
    assert not Network(net, torch.randn(9, 3)).is_compiled


def test_last_layer_is_the_last_used_and_not_the_last_declared():
    network = Network(Custom(OTHER["residual"]), torch.randn(9, 3), "last_layer")
    assert list(network.layout.slots) == ["c.weight", "c.bias"]


def test_ties_and_frozen_tensors_are_kept():
    net = mlp(4, 4, 4, 1)
    net[2].weight = net[0].weight
    net[4].bias.requires_grad_(False)
    network = Network(net, torch.randn(9, 4))
    assert list(network.layout.slots) == ["0.weight", "0.bias", "2.bias", "4.weight"]
    assert network.reference.module[2].weight is network.reference.module[0].weight


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_old_style_weight_norm():
    net, x = nn.Sequential(nn.utils.weight_norm(nn.Linear(3, 2))), torch.randn(9, 3)
    network = Network(net, x)
    torch.testing.assert_close(network.forward(network.weights[None], x)[0], net(x))
    assert not torch.allclose(network.forward(2 * network.weights[None], x)[0], net(x))


def test_every_random_tensor_starts_differently_in_each_chain():
    net = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), nn.Flatten())
    network = Network(net, torch.randn(9, 3, 4))
    starts = network.layout.unflatten(network.initialise(2, torch.Generator()))
    for name, tensor in net.named_parameters():
        assert torch.equal(*starts[name]) == bool(tensor.std() == 0)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda m, x: m.c(m.a(x) + torch.randn(len(x), 4)), "random even in evaluation"),
        (lambda m, x: m.c(m.a(x)).sum(), "a row for each row"),
        (lambda m, x: (m.a(x), x), "returns a tuple"),
        (lambda m, x: m.b(x), r"cannot take X, shaped \(rows, 3\)"),
    ],
)
def test_unusable_networks_are_refused(forward, message):
    with pytest.raises(DubietyError, match=message):
        Network(Custom(forward), torch.randn(9, 3))
