"""Predictions of many outputs, and their agreement with draws."""

import pytest
import torch
from support import mlp
from torch import nn
from torch.nn import functional

import dubiety
from dubiety import priors
from dubiety.laplace.linalg import kronecker
from dubiety.methods import Laplace

STRUCTURES = ["full", "kronecker", "diagonal"]


class Then(nn.Module):
    def __init__(self, layer, step):
        super().__init__()
        self.layer, self.step = layer, step

    def forward(self, x):
        return self.step(self.layer(x))


def fitted(net, x, y, likelihood="categorical", std=3.0, **options):
    method, prior = Laplace(narrow=False, **options), priors.Normal(std)
    return dubiety.fit(net, (x, y), likelihood, method=method, prior=prior, pretrained=True)


# A network of tokens with 4 features, and its likelihood.
TAGGERS = {
    "head": (lambda: nn.Linear(4, 2), "categorical"),
    "hidden": (lambda: mlp(4, 5, 3), "categorical"),
    "scaled": (lambda: Then(nn.Linear(4, 3), lambda f: 2 * f), "categorical"),
    "binary": (lambda: Then(nn.Linear(4, 1), lambda f: f[..., 0]), "bernoulli"),
    "counts": (lambda: Then(mlp(4, 5, 1), lambda f: f[..., 0]), "poisson"),
}


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("name", TAGGERS)
def test_a_token_does_not_depend_on_the_length(name, structure):
    (build, likelihood), x = TAGGERS[name], torch.randn(6, 5, 4)
    posterior = fitted(build(), x, torch.randint(2, (6, 5)), likelihood, structure=structure)
    new, found = torch.randn(3, 40, 4), []
    for length in (1, 2, 17, 40):
        p = posterior.predict(new[:, :length])
        found.append((p.mutual_information if p.is_classification else p.epistemic_std)[:, 0])
    assert found[0].min() > 1e-3
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("structure", ["full", "kronecker"])
@pytest.mark.parametrize("kind", ["classes", "tokens", "pixels", "transposed"])
def test_what_logits_share_does_not_become_noise(kind, structure):
    """The data pin the differences of the logits, and leave their sum at a very wide prior."""
    net, shape, labels, axis = {
        "classes": (nn.Linear(1, 40), (4000, 1), (4000,), 1),
        "tokens": (nn.Linear(1, 2), (60, 20, 1), (60, 20), 2),
        "pixels": (nn.Conv2d(1, 3, 1), (60, 1, 4, 5), (60, 4, 5), 1),
        "transposed": (Then(nn.Linear(1, 2), lambda f: f.mT), (60, 20, 1), (60, 20), 1),
    }[kind]
    x = torch.randn(shape)
    p = fitted(net, x, torch.zeros(labels).long(), std=30.0, structure=structure).predict(x[:9])
    expected = net(x[:9]).softmax(axis).movedim(axis, -1).detach()
    torch.testing.assert_close(p.probs, expected, rtol=0.02, atol=0.003)


@pytest.mark.parametrize("net", [nn.Linear(3, 2), Then(nn.Linear(3, 2), lambda f: f.mT)])
def test_a_head_of_two_classes_has_its_exact_curvature_at_every_position(net):
    x, y = torch.randn(9, 5, 3), torch.randint(2, (9, 5))
    y[0, 2:] = -100
    found, expected = (fitted(net, x, y, structure=s) for s in ("auto", "full"))
    assert found.notes["curvature"].startswith("kronecker")
    torch.testing.assert_close(found.covariance(x), expected.covariance(x), rtol=1e-3, atol=1e-3)


def test_a_layer_before_a_clamp_is_not_the_output_layer():
    x, net = torch.randn(20, 5, 3), Then(nn.Linear(3, 2), lambda f: f.clamp(-50, 50))
    posterior = fitted(net, x, torch.randint(2, (20, 5)), structure="kronecker")
    assert posterior.predict(1e6 * x).mutual_information.max() < 1e-9


def test_positions_are_coupled_as_the_weights_couple_them():
    net, x = nn.Linear(2, 2, bias=False), torch.randn(2, 3, 2)
    nn.init.zeros_(net.weight)
    posterior = fitted(net, x, torch.randint(2, (2, 3)), draws=256)
    new = torch.tensor([[[3.0, 1], [3, 1], [-3, -1]]]).expand(2, 3, 2)
    y = torch.tensor([[1, 1, 0], [1, 1, 1]])
    each = posterior.sample_functions(new, 4000).softmax(-1)[:, 0, torch.arange(3), y]
    found = posterior.predict(new).log_prob(y)
    torch.testing.assert_close(found, each.prod(2).mean(0).log(), atol=0.08, rtol=0)
    assert found[0] > found[1] + 1


@pytest.mark.parametrize("validated", [False, True])
def test_draws_are_those_of_the_prediction(validated):
    x, net = torch.randn(500, 6), mlp(6, 30, 4, activation=nn.ReLU)
    y, adam = x[:, :4].argmax(1), torch.optim.Adam(net.parameters(), 0.05)
    for _ in range(150):
        adam.zero_grad()
        functional.cross_entropy(net(x[:200]), y[:200]).backward()
        adam.step()
    options = {"method": Laplace(structure="kronecker"), "parameters": "last_layer"}
    options |= {"validation": (x[200:], y[200:])} if validated else {}
    posterior = dubiety.fit(net, (x[:200], y[:200]), "categorical", pretrained=True, **options)
    assert posterior.calibration.spread < 0.9
    assert "spread times" in posterior.summary()
    functions, p = posterior.sample_functions(x, 500), posterior.predict(x)
    assert (functions.softmax(-1).mean(0) - p.probs).abs().mean() < 0.005
    variances = posterior.covariance(x[:5]).reshape(20, 20).diag()
    torch.testing.assert_close(functions[:, :5].var(0).flatten(), variances, rtol=0.3, atol=0)
    drawn = posterior.sample_weights(500)
    logits = net[:2](x) @ drawn["2.weight"].mT + drawn["2.bias"][:, None]
    torch.testing.assert_close(
        logits / posterior.calibration.temperature, functions, atol=1e-3, rtol=1e-3
    )


def test_binned_units_give_the_same_evidence(monkeypatch):
    net, x, y = nn.Linear(5, 300), 3 * torch.randn(200, 5), torch.randint(300, (200,))
    method, found = Laplace(structure="kronecker", narrow=False), []
    for most in (4096, 10):
        monkeypatch.setattr(kronecker, "_MOST_UNITS", most)
        found.append(dubiety.fit(net, (x, y), "categorical", method=method, pretrained=True))
    assert 0 < abs(found[0].log_evidence - found[1].log_evidence) < 0.02
    torch.testing.assert_close(*(f.predict(x).probs for f in found), rtol=1e-2, atol=1e-5)


def test_validation_calibrates_each_of_many_labels():
    """A row's labels are wrong together, which a joint score would explain by a huge spread."""
    x, net = torch.randn(150, 200, 2), nn.Linear(2, 2)
    net.weight.data, net.bias.data = torch.tensor([[0.0, 0], [4, 0]]), torch.zeros(2)
    y = (x[..., 0] + torch.randn(150, 1) + 0.1 * torch.randn(150, 200) > 0).long()
    held = (x[50:], y[50:])
    posterior = dubiety.fit(net, (x[:50], y[:50]), "categorical", pretrained=True, validation=held)
    loss = -posterior.predict(x[50:]).probs.gather(2, y[50:, :, None]).log().sum() / 100
    assert float(loss) == pytest.approx(posterior.validation_loss["posterior"], rel=1e-3)
    assert loss < 1.001 * posterior.validation_loss["scaled"]
