"""Curvatures and predictions, against Jacobians that plain autograd builds row by row."""

import re

import pytest
import torch
from support import mlp, model_of
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import dubiety
from dubiety import likelihoods, priors
from dubiety.inference import starts
from dubiety.laplace import gauss_newton, sums
from dubiety.laplace import structure as structures
from dubiety.laplace.fisher import Fisher
from dubiety.methods import Laplace
from dubiety.network.jacobians import linearisation

NOISE = likelihoods.Gaussian(std=0.5)


class Custom(nn.Module):
    def __init__(self, forward, **layers):
        super().__init__()
        self.steps = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.steps(self, x)


class Cube(torch.autograd.Function):
    """Its backward pass leaves autograd."""

    @staticmethod
    def forward(ctx, x):
        ctx.slope = 3 * x.detach() ** 2
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return gradient.detach() * ctx.slope


def tied():
    net = Custom(lambda m, x: m.b(m.a(x).tanh().mean(1)), a=nn.Embedding(5, 3), b=nn.Linear(3, 5))
    net.b.weight = net.a.weight
    return net


def pair(forward):
    return lambda: Custom(forward, a=nn.Linear(3, 3), b=nn.Linear(3, 2))


def convolutional(layer, features):
    return lambda: nn.Sequential(layer(), nn.ReLU(True), nn.Flatten(), nn.Linear(features, 2))


def attention():
    block = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
    return Custom(lambda m, x: m.b(m.a(x)[:, 0]), a=block, b=nn.Linear(4, 2))


def recurrent():
    layers = {"a": nn.LSTM(3, 2, batch_first=True), "b": nn.Linear(2, 2)}
    return Custom(lambda m, x: m.b(m.a(x)[0][:, -1]), **layers)


# A network, the shape of a row (none for tokens), and what the diagonal blocks' names contain.
NETWORKS = {
    "dense": (lambda: mlp(3, 4, 2), (3,), None),
    "twice": (pair(lambda m, x: m.b(m.a(m.a(x).tanh()))), (3,), None),
    "sequence": (pair(lambda m, x: m.b(m.a(x).relu_())), (4, 3), None),
    "time first": (pair(lambda m, x: m.b(m.a(x.transpose(0, 1)).sin().sum(0))), (11, 3), None),
    "unused": (pair(lambda m, x: m.b(x)), (3,), "^a"),
    "also read": (pair(lambda m, x: m.b(m.a(x) * m.a.weight[0])), (3,), "^a"),
    "checkpoint": (pair(lambda m, x: m.b(checkpoint(m.a, x, use_reentrant=False))), (3,), None),
    "re-entrant": (pair(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True)), (3,), "."),
    "own function": (pair(lambda m, x: m.b((h := m.a(x)) + Cube.apply(h))), (3,), None),
    "conv1d": (convolutional(lambda: nn.Conv1d(2, 3, 2, padding="same"), 15), (2, 5), None),
    "conv2d": (convolutional(lambda: nn.Conv2d(2, 3, (2, 3), 2, 1, (2, 1)), 27), (2, 5, 5), None),
    "conv3d": (convolutional(lambda: nn.Conv3d(1, 2, 2, bias=False), 16), (1, 3, 3, 3), None),
    "grouped": (convolutional(lambda: nn.Conv2d(4, 6, 2, groups=2), 24), (4, 3, 3), None),
    "norm": (lambda: nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), mlp(4, 2)), (3,), "^1"),
    "tied": (tied, None, "a.weight|b.bias"),
    "attention": (attention, (3, 4), "norm"),
    "recurrent": (recurrent, (3, 3), "^a"),
}


def problem(name, rows=6):
    build, shape, _ = NETWORKS[name]
    net = build().double().eval()
    x = torch.randn(rows, *shape).double() if shape else torch.randint(5, (rows, 3))
    return net, x, torch.randn_like(net(x)).detach()


def jacobian(net, x):
    """``(rows, outputs, weights)``."""
    rows = []
    for n in range(len(x)):
        for k in range(net(x[:1]).numel()):
            net.zero_grad()
            net(x[n : n + 1]).flatten()[k].backward()
            parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in net.parameters()]
            rows.append(nn.utils.parameters_to_vector(parts))
    return torch.stack(rows).unflatten(0, (len(x), -1))


def fitted(net, x, y, structure, likelihood=NOISE, **options):
    method, prior = Laplace(structure=structure, **options), priors.Normal(0.7)
    return dubiety.fit(net, (x, y), likelihood, method=method, prior=prior, pretrained=True)


def covariance_of(posterior):
    network, gaussian = posterior.predictor.network, posterior.gaussian
    identity = torch.eye(network.size).double()
    columns = [block.gather(network.layout, identity) for block in gaussian.blocks]
    return gaussian.flat(network.layout, gaussian.solve(columns))


def curvature_of(posterior):
    covariance = covariance_of(posterior)
    return covariance.inverse() - torch.eye(len(covariance)).double() / 0.7**2


@pytest.mark.filterwarnings("ignore:(None of the inputs|Using padding)")
@pytest.mark.parametrize("name", NETWORKS)
def test_any_architecture_matches_its_jacobians(name):
    net, x, y = problem(name)
    j = jacobian(net, x).flatten(0, 1)
    expected = j.T @ j / 0.25
    for structure in ("full", "diagonal", "kronecker"):
        posterior = fitted(net, x, y, structure)
        if structure != "kronecker":
            wanted = expected if structure == "full" else expected.diag().diag()
            torch.testing.assert_close(curvature_of(posterior), wanted, atol=1e-7, rtol=1e-7)
        joint = j @ covariance_of(posterior) @ j.T
        torch.testing.assert_close(
            posterior.predict(x).epistemic_std.flatten(), joint.diag().sqrt()
        )
    torch.testing.assert_close(posterior.covariance(x).reshape(joint.shape), joint)
    listed, pattern = posterior.notes.get("diagonal blocks"), NETWORKS[name][2]
    if name == "attention" and not hasattr(torch.overrides, "redispatch_function"):
        pattern += "|self_attn"
    wanted = [k for k, _ in net.named_parameters() if pattern and re.search(pattern, k)]
    assert listed == (", ".join(wanted) or None)


# Layers whose curvature is one Kronecker product: (network, shape of a row).
EXACT = {
    "deep linear": (lambda: mlp(3, 4, 2, activation=nn.Identity), (3,)),
    "each token": (pair(lambda m, x: m.b(m.a(x))), (4, 3)),
    "pooled tokens": (pair(lambda m, x: m.b(m.a(x).mean(1))), (4, 3)),
    "twice, side by side": (pair(lambda m, x: torch.cat([m.b(m.a(x)), m.b(m.a(x**2))], 1)), (3,)),
    "twice, added": (pair(lambda m, x: m.b(m.a(x) + m.a(x**2))), (3,)),
    "twice, on one input": (pair(lambda m, x: m.b(m.a(x) + 3 * m.a(x).flip(1))), (3,)),
    "each pixel": (lambda: nn.Conv2d(2, 4, 2, groups=2), (2, 3, 3)),
    "pooled pixels": (lambda: nn.Sequential(nn.Conv2d(2, 3, 2), nn.AvgPool2d(3)), (2, 4, 4)),
}


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("batch", [1, 4, 100])
def test_kronecker_is_dense_where_it_should_be_exact(name, batch, monkeypatch):
    monkeypatch.setattr(gauss_newton, "rows_at_once", lambda *_: batch)
    build, shape = EXACT[name]
    net, x = build().double(), torch.randn(9, *shape).double() + 0.5
    j = jacobian(net, x).flatten(0, 1)
    owners = [k.rpartition(".")[0] for k, p in net.named_parameters() for _ in range(p.numel())]
    same = torch.tensor([[a == b for a in owners] for b in owners])
    found = curvature_of(fitted(net, x, net(x).detach(), "kronecker"))
    torch.testing.assert_close(found, j.T @ j / 0.25 * same)


@pytest.mark.parametrize(
    ("likelihood", "outputs", "rows"),
    [("categorical", 3, 1), ("bernoulli", 1, 9), ("poisson", 1, 9)],
)
def test_kronecker_is_exact_for_generalised_linear_models(likelihood, outputs, rows):
    net, x, y = nn.Linear(3, outputs).double(), torch.randn(rows, 3).double(), torch.ones(rows)
    found, expected = (fitted(net, x, y, s, likelihood) for s in ("kronecker", "full"))
    torch.testing.assert_close(curvature_of(found), curvature_of(expected))
    assert found.log_evidence == pytest.approx(expected.log_evidence)


@pytest.mark.parametrize(
    ("likelihood", "targets", "outputs"),
    [
        (likelihoods.Gaussian(), 2, 2),
        (likelihoods.Heteroscedastic(), 1, 2),
        (likelihoods.StudentT(df=4.0), 1, 1),
        (likelihoods.StudentT(heteroscedastic=True), 1, 2),
        (likelihoods.Categorical(), 1, 2),
        (likelihoods.Categorical(), 1, 3),
        (likelihoods.Bernoulli(), 2, 2),
        (likelihoods.Poisson(), 1, 1),
    ],
    ids=repr,
)
def test_fisher_is_the_covariance_of_the_score(likelihood, targets, outputs):
    y = torch.tensor([[0.0], [1.0]]).expand(2, targets)
    model = model_of(nn.Linear(1, outputs).double(), y[:, :1], y, likelihood, pretrained=True)
    f = torch.linspace(0.3, 1.1, outputs).double()[None]
    h = starts.initial(model, 1, torch.Generator())[:, model.network.size :]
    drawn = model.likelihood.given(f[None], h).sample(40_000, [0])[:, 0].double()
    scores = model.likelihood.gradient(f.repeat(len(drawn), 1)[None], drawn, h)[0][0]
    fisher = Fisher.of(model.likelihood, f, model.data.y[:1], h[0])
    exact = torch.cat(list(fisher.directions(outputs, torch.Generator())))
    torch.testing.assert_close(exact.T @ exact, fisher.summed())
    torch.testing.assert_close(fisher.summed().diag(), fisher.diagonal[0])
    margin = 0.04 * float(fisher.diagonal.max())
    torch.testing.assert_close(
        scores.T @ scores / len(scores), fisher.summed(), atol=margin, rtol=0
    )


def test_sampled_rows_directions_and_passes_estimate_the_curvature():
    net = nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3), nn.Tanh(), nn.Linear(3, 3)).double()
    net[3].weight.data *= 8
    x = 2 * torch.randn(20_000, 2).double()
    y, probs = net(x).argmax(1), net(x).softmax(1).detach()
    outputs = torch.func.jacfwd(lambda weights: torch.func.functional_call(net, weights, x))
    j = torch.cat([part.flatten(2) for part in outputs(dict(net.named_parameters())).values()], 2)
    centred = j - probs[:, None] @ j
    expected = (probs[..., None] * centred**2).sum((0, 1))
    sampled = fitted(net, x, y, "diagonal", "categorical")
    assert "sampled" in sampled.summary()
    assert "random direction" in sampled.summary()
    misses = (curvature_of(sampled).diag() / expected).log()
    assert misses.abs().max() < 0.4
    assert misses.mean().abs() < 0.1
    net[1] = nn.Identity()  # normalising three units lets a few rows rule the curvature
    found, exact = (
        curvature_of(fitted(net, x, y, "kronecker", "categorical", probes=probes))
        for probes in (None, 3)
    )
    assert 0 < (found - exact).norm() / exact.norm() < 0.05


def test_sampled_positions_estimate_a_convolution(monkeypatch):
    net = Custom(lambda m, x: 2 * m.a(x), a=nn.Conv1d(1, 1, 2)).double()  # not an output layer
    x = torch.randn(400, 1, 20).double() + 1
    exact = curvature_of(fitted(net, x, net(x).detach(), "kronecker"))
    monkeypatch.setattr(sums, "_POSITIONS", 2000)
    found = curvature_of(fitted(net, x, net(x).detach(), "kronecker"))
    assert 0 < (found - exact).norm() / exact.norm() < 0.06


def test_a_wide_side_gets_a_diagonal_factor(monkeypatch):
    net, x = nn.Linear(3, 2, bias=False).double(), torch.randn(9, 3).double()
    expected = curvature_of(fitted(net, x, x[:, :2], "diagonal"))
    monkeypatch.setattr(structures, "_UNITS", 1)
    monkeypatch.setattr(structures, "_COLUMNS", 1)
    posterior = fitted(net, x, x[:, :2], "kronecker")
    torch.testing.assert_close(curvature_of(posterior), expected)
    assert "wide side of weight" in posterior.summary()


@pytest.mark.parametrize("name", ["dense", "conv2d", "norm"])
@pytest.mark.parametrize("structure", ["full", "kronecker", "diagonal"])
def test_predictions_can_be_differentiated(name, structure):
    net, x, y = problem(name)
    posterior = fitted(net, x, y, structure)

    def results(x):
        p = posterior.predict(x)
        return p.mean, p.std, p.log_prob(y[:2]), posterior.sample_functions(x, 2)

    assert torch.autograd.gradcheck(results, x[:2].clone().requires_grad_(), fast_mode=True)
    assert not any(value.requires_grad for value in results(x[:2]))
    with torch.inference_mode():
        inferred = results(x[:2].clone())
    torch.testing.assert_close(inferred, results(x[:2]))


@pytest.mark.parametrize("structure", ["full", "kronecker", "diagonal"])
def test_many_outputs_match_their_jacobians(structure, monkeypatch):
    monkeypatch.setattr(linearisation, "_CHUNK_BYTES", 20_000)
    net, x = mlp(2, 3, 40).double(), torch.randn(7, 2).double()
    posterior, j = fitted(net, x, net(x).detach(), structure), jacobian(net, x)
    expected = (j @ covariance_of(posterior) * j).sum(2).sqrt()
    margin = 1e-8 if structure == "full" else 0.12  # the hidden layer acts through 128 draws
    torch.testing.assert_close(posterior.predict(x).epistemic_std, expected, rtol=margin, atol=0)


@pytest.mark.parametrize("structure", ["full", "kronecker"])
def test_class_probabilities_integrate_the_logits(structure):
    net, x = mlp(2, 4, 3).double(), torch.randn(8, 2).double()
    posterior = fitted(
        net, x, torch.arange(8) % 3, structure, "categorical", narrow=False, draws=512
    )
    expected = functional.softmax(posterior.sample_functions(3 * x, 2000), 2).mean(0)
    torch.testing.assert_close(posterior.predict(3 * x).probs, expected, atol=0.025, rtol=0)
    assert (expected - net(3 * x).softmax(1)).abs().max() > 0.04
