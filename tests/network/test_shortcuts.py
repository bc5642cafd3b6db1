"""The batched path, and running fixed layers once, against the reference."""

import pytest
import torch
from architectures import CASES, Net
from support import mlp, short
from torch import nn

import dubiety
from dubiety.data import as_inputs
from dubiety.network import Network
from dubiety.network.batched import Batched

BATCHED = {"convolution", "tagger", "segmenter", "denoiser", "shared", "half"}


@pytest.mark.parametrize("parameters", ["all", "last_layer"])
@pytest.mark.parametrize("kind", CASES)
def test_every_path_gives_the_reference(kind, parameters):
    case = CASES[kind](9)
    network = Network(case.net, as_inputs(case.x), parameters)
    x, before = network.cast(as_inputs(case.x)), dict(network.reference.module.named_parameters())
    weights = network.weights + 0.1 * torch.randn(5, network.size)
    (found, pull), (expected, pull_expected) = (
        n.vjp(weights, x) for n in (network, network.plain())
    )
    torch.testing.assert_close((found, network.forward(weights, x)), (expected, expected))
    torch.testing.assert_close(pull(expected), pull_expected(expected), rtol=1e-4, atol=1e-4)
    assert all(before[name] is p for name, p in network.reference.module.named_parameters())
    if parameters == "all":
        assert bool(network.shortcuts.batched) == (kind in BATCHED)


def test_a_branch_that_cannot_be_batched_falls_back():
    def steps(m, x):
        h = m.a(x).sin()
        return h * float(h.max()) if len(x) == 7 else h

    network, x = Network(Net(steps, a=nn.Linear(2, 1)), torch.randn(9, 2)), torch.randn(7, 2)
    weights = torch.randn(4, 3)
    assert network.shortcuts.batched
    torch.testing.assert_close(network.forward(weights, x), network.plain().forward(weights, x))


def adapted(seen):
    """A body that counts its rows, an adapter beside a frozen layer, and a head."""

    class Body(nn.Linear):
        def forward(self, x):
            seen.append(len(x))
            return super().forward(x)

    def steps(m, x):
        h = m.body(x).relu_()
        return m.head((m.base(h) + m.up(m.down(h))).tanh())

    sizes = {"base": (8, 8), "down": (8, 2), "up": (2, 8), "head": (8, 1)}
    return Net(steps, body=Body(3, 8), **{name: nn.Linear(*size) for name, size in sizes.items()})


@pytest.mark.parametrize("name", ["laplace", "mclmc", "vi", "ensemble"])
@pytest.mark.parametrize("parameters", ["last_layer", ["up", "down"]], ids=["head", "adapter"])
def test_fixed_layers_run_once_for_each_row(parameters, name):
    seen, x = [], torch.randn(5000, 3)
    options = {"method": short(name, epochs=2), "parameters": parameters, "pretrained": True}
    posterior = dubiety.fit(adapted(seen), (x[:2000], x[:2000, 0]), "gaussian", **options)
    if parameters == "last_layer":
        assert 2000 <= sum(seen) < 2200
    seen.clear()
    assert posterior.predict(x).epistemic_std.min() > 0
    assert 5000 <= sum(seen) < 5200


def test_a_layer_that_is_reached_through_detach_is_not_reused():
    def steps(m, x):
        return m.a(x) + m.frozen(m.a(x).detach())

    net = Net(steps, a=nn.Linear(2, 2), frozen=nn.Linear(2, 2).requires_grad_(False))
    network, x, weights = Network(net, torch.randn(9, 2)), torch.randn(9, 2), torch.randn(2, 6)
    torch.testing.assert_close(network.forward(weights, x), network.plain().forward(weights, x))


def test_activations_too_large_to_keep_are_computed_again(monkeypatch):
    case = CASES["recurrent"](9)
    network = Network(case.net, case.x)
    weights = network.initialise(3, torch.Generator())
    outputs, pull = network.vjp(weights, case.x)
    monkeypatch.setattr(dubiety.network.cost, "_MOST_GRAPH_BYTES", 0)
    torch.testing.assert_close(network.vjp(weights, case.x)[1](outputs), pull(outputs))


def test_tiles_of_rows_give_the_same_gradient():
    x, weights = torch.randn(1001, 3), torch.randn(2, 26)
    network = Network(mlp(3, 4, 2), x)
    found, pull = Batched(network.reference, network.layout, tiled=True).vjp(weights, x)
    expected, pull_expected = network.plain().vjp(weights, x)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(pull(found), pull_expected(found), rtol=1e-4, atol=1e-3)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_batched_pass_leaves_nothing_in_the_module():
    network = Network(nn.utils.weight_norm(nn.Linear(3, 2)), x := torch.randn(9, 3))
    network.forward(torch.randn(4, network.size), x)
    assert not torch._C._functorch.is_batchedtensor(network.reference.module.weight)


def test_what_follows_the_last_layer_is_kept_even_if_the_first_rows_do_not_show_it():
    def steps(m, x):
        return m.head(m.body(x[:, :1])) + x[:, 1:].log()

    net, x = Net(steps, body=nn.Linear(1, 2), head=nn.Linear(2, 1)), torch.ones(9, 2)
    x[5:, 1] = 100
    network = Network(net, x, "last_layer")
    torch.testing.assert_close(network.forward(network.weights.repeat(2, 1), x)[1], net(x))
