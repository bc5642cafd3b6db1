"""`"last_layer"` is the layer that makes the output."""

import pytest
import torch
from architectures import Net, tagger
from support import short, untouched
from torch import nn

import dubiety
from dubiety.network import Network


def filled(m, x):
    h, out = m.body(x), x.new_zeros(len(x), 4)
    out[:, :2] = m.a(h)
    out[:, 2:].copy_(m.b(h))
    return out


HEADS = {
    "an unused head runs last": (lambda m, x: {"logits": m.a(h := m.body(x)), "v": m.b(h)}, "a"),
    "an unused head reads the output": (lambda m, x: [f := m.a(m.body(x)), m.b(f)][0], "a"),
    "joined": (lambda m, x: torch.cat([m.a(h := m.body(x)), m.b(h).exp()], 1), "ab"),
    "filled in": (filled, "ab"),
    "residual": (lambda m, x: (h := m.a(m.body(x))) + m.b(h), "b"),
    "a product": (lambda m, x: (m.body(x) @ m.a.weight.T).type_as(m.b.weight), "a"),
    "called twice": (lambda m, x: m.a(m.a(m.body(x))), "a"),
}


@pytest.mark.parametrize("kind", HEADS)
def test_the_layers_that_make_the_output(kind):
    steps, expected = HEADS[kind]
    net = Net(steps, **{name: nn.Linear(2, 2) for name in ("a", "b", "body")})
    names = Network(net, torch.randn(9, 2), "last_layer").layout.slots
    assert list(names) == [f"{layer}.{part}" for layer in expected for part in ("weight", "bias")]


def head_first():
    layers = {"head": nn.Linear(4, 6), "table": nn.Embedding(6, 4), "body": nn.Linear(4, 4)}
    net = Net(lambda m, x: m.head(m.body(m.table(x))), **layers)
    net.table.weight = net.head.weight
    return net


@pytest.mark.parametrize("pretrained", [False, True])
@pytest.mark.parametrize(("make", "head"), [(lambda: tagger(1).net, "3"), (head_first, "head")])
def test_a_tied_head_is_random_and_the_embedding_is_not(make, head, pretrained, tmp_path):
    net, (_, x, y, _) = make(), tagger(20)
    options = {"method": short("laplace"), "parameters": "last_layer", "pretrained": pretrained}
    with untouched(net):
        posterior = dubiety.fit(net, (x, y), "categorical", **options)
    assert set(posterior.sample_weights(1)) == {f"{head}.weight", f"{head}.bias"}
    assert {"0.weight", "table.weight"} & set(posterior.point_estimates)
    assert posterior.predictor.network.head is not None
    posterior.save(tmp_path / "net.dub")
    again = dubiety.load(tmp_path / "net.dub", make())
    torch.testing.assert_close(again.predict(x).probs, posterior.predict(x).probs)


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [("3", ["3.weight", "3.bias"]), ("*.weight", ["0.weight", "1.weight"]), ("0", ["0.weight"])],
)
def test_patterns_untie_only_the_head_alone(patterns, expected):
    case = tagger(9)
    network = Network(case.net, case.x, patterns)
    module = network.reference.module
    assert list(network.layout.slots) == expected
    assert (module[3].weight is module[0].weight) == (patterns != "3")
