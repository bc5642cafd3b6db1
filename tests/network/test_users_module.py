"""What the user does round a fit, or later, and modules that cannot be used."""

import copy

import pytest
import torch
from architectures import CASES, Net
from support import mlp, short, sine
from torch import nn

import dubiety
from dubiety import DubietyError
from dubiety.network import Network, Snapshot, shared_memory, trains_only_adapter
from dubiety.network.dropout import functions
from dubiety.runtime import devices, storage


@pytest.mark.parametrize("draws", [1, 5])
@pytest.mark.parametrize("parameters", ["all", "last_layer"])
@pytest.mark.parametrize("kind", ["convolution", "recurrent", "checkpointed", "denoiser", "dense"])
def test_input_gradients_are_those_of_each_draws_module(kind, parameters, draws):
    net, x = CASES[kind](6)[:2] if kind in CASES else (mlp(3, 4, 2), torch.randn(6, 3))
    network, x = Network(net, x, parameters), x.clone().requires_grad_()
    weights = network.weights + 0.3 * torch.randn(draws, network.size)
    network.forward_all(weights, x).square().sum().backward()
    found, x.grad = x.grad, None
    for vector in weights:
        net.eval().load_state_dict(network.layout.unflatten(vector), strict=False)
        net(x).square().sum().backward()
    torch.testing.assert_close(found, x.grad, rtol=1e-3, atol=1e-4)


def test_input_gradients_keep_dropouts_masks():
    net = nn.Sequential(nn.Linear(2, 9, False), nn.Dropout(), nn.Linear(9, 1, False))
    network = Network(net, x := torch.randn(4, 2).requires_grad_())
    f = functions(network, network.weights, x, [0, 1], shared=True)
    (slope,) = torch.autograd.grad(f.sum(), x)
    torch.testing.assert_close((slope * x).sum(1), f.sum((0, 2)))  # each draw is linear


@pytest.mark.parametrize("name", ["map", "mclmc", "ensemble", "vi", "dropout"])
def test_a_prediction_from_draws_has_its_slope(name):
    x, y = (part.double() for part in sine(40))
    posterior = dubiety.fit(mlp(1, 4, 1).double(), (x, y), "gaussian", method=short(name))
    points = x[:2].clone().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: (p := posterior.predict(x)).mean + p.std, points)


def test_a_second_derivative_is_refused():
    network = Network(mlp(1, 4, 1), x := torch.randn(4, 1).requires_grad_())
    with pytest.raises(DubietyError, match="only once"):
        torch.autograd.grad(network.forward(network.weights[None], x).sum(), x, create_graph=True)


@pytest.mark.parametrize("name", ["map", "ensemble"])
def test_autocast_round_the_calls_changes_nothing(name):
    net, (x, y) = mlp(1, 4, 1, activation=nn.ELU), sine(40)
    expected = dubiety.fit(net, (x, y), "gaussian", method=short(name)).predict(x)
    with torch.autocast("cpu", torch.bfloat16):
        found = dubiety.fit(net, (x, y), "gaussian", method=short(name)).predict(x)
        assert torch.is_autocast_enabled("cpu")
    torch.testing.assert_close((found.mean, found.std), (expected.mean, expected.std))


def test_a_modules_own_autocast_gives_each_draw_its_weights():
    rounded = torch.autocast("cpu", torch.bfloat16)(lambda m, x: m.a(x).float())
    network = Network(Net(rounded, a=nn.Linear(2, 1)), x := torch.randn(5, 2))
    with torch.autocast("cpu", torch.bfloat16):
        first, second = network.forward(torch.stack([network.weights, -network.weights]), x)
    torch.testing.assert_close(first, -second)


def last_layer_fit(net, pretrained=True):
    options = {"parameters": "last_layer", "pretrained": pretrained, "method": short("laplace")}
    return dubiety.fit(net, sine(30), "gaussian", **options)


CHANGES = {
    "in place": lambda net: nn.init.normal_(net[2].weight),
    "unseen by autograd": lambda net: net[2].weight.data.neg_(),
    "one value": lambda net: net[2].weight.detach().numpy().__setitem__((3, 3), 0),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_is_harmless_or_refused(change, monkeypatch):
    net, x = mlp(1, 40, 40, 1), sine(5)[0]
    copied, before = last_layer_fit(net), copy.deepcopy(net.state_dict())
    monkeypatch.setattr(shared_memory, "_COPY_BYTES", 0)
    shared = last_layer_fit(net)
    expected = shared.predict(x).mean
    assert shared.predictor.network.tensors["2.weight"].data_ptr() == net[2].weight.data_ptr()
    CHANGES[change](net)
    torch.testing.assert_close(copied.predict(x).mean, expected)
    for use in (lambda: shared.predict(x), lambda: Snapshot.of(shared.predictor.network)):
        with pytest.raises(DubietyError, match="have changed since the fit"):
            use()
    net.load_state_dict(before)
    assert torch.equal(shared.predict(x).mean, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_snapshot_can_leave_out_the_frozen_weights(dtype, tmp_path):
    net = mlp(1, 8, 1).to(dtype)
    network = last_layer_fit(net).predictor.network
    storage.write(tmp_path / "net.dub", Snapshot.of(network, frozen=False))
    snapshot = storage.read(tmp_path / "net.dub")
    assert list(snapshot.tensors) == ["2.weight", "2.bias"]
    torch.testing.assert_close(snapshot.onto(net).tensors, network.tensors)
    with pytest.raises(DubietyError, match=r"0\.weight has other values"):
        snapshot.onto(mlp(1, 8, 1).to(dtype))


def test_weights_that_the_fit_trained_are_never_left_out():
    net = mlp(1, 4, 4, 1)
    net[0].requires_grad_(False)
    network = last_layer_fit(net, pretrained=False).predictor.network
    for candidate in (network, Snapshot.of(network).onto(net)):
        assert list(Snapshot.of(candidate, frozen=False).omitted) == ["0.weight", "0.bias"]


def test_an_adapter_is_a_few_weights_beside_frozen_ones():
    net = mlp(20, 20, 20, 1)
    assert not trains_only_adapter(net)
    assert not trains_only_adapter(net[0].requires_grad_(False) and net)
    assert trains_only_adapter(net[2].requires_grad_(False) and net)


def test_a_device_without_float64_gives_way_to_the_cpu(monkeypatch):
    def refuse(*args, **options):
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")

    monkeypatch.setattr(torch, "zeros", refuse)
    assert devices.with_float64.__wrapped__(torch.device("mps")) == torch.device("cpu")


class Packed(nn.Parameter):
    """As bitsandbytes holds four-bit weights."""


def packed():
    net = mlp(1, 4, 1)
    net[0].weight = Packed(torch.zeros(2, 1, dtype=torch.uint8), requires_grad=False)
    return net


def offloaded():
    net = mlp(1, 4, 1)
    net[2].to("meta")
    return net


def frozen_adapter():
    net = mlp(1, 4, 1).requires_grad_(False)
    net.peft_config = {}
    return net


def quantised(*layers):
    return torch.ao.quantization.quantize_dynamic(mlp(1, 4, 4, 1), set(layers))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (packed, r"0\.weight is quantised"),
        (offloaded, r"2\.weight is on the meta device.* offloaded"),
        (frozen_adapter, "is_trainable=True"),
        (lambda: quantised("0", "2", "4"), "is quantised"),
        (lambda: quantised("2"), "quantised layers"),
    ],
)
def test_an_unusable_module_is_refused_by_its_cause(make, message):
    with pytest.raises(DubietyError, match=message):
        dubiety.fit(make(), sine(20), "gaussian")
