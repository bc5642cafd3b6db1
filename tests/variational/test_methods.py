"""vi, bbb, alpha and pbp, as a user meets them."""

import pytest
import torch
from sklearn.datasets import load_digits
from support import mlp, sine
from torch import nn

import dubiety
from dubiety import DubietyError, likelihoods, metrics, priors
from dubiety.methods import IVON, PBP, VI, AlphaDivergence, BayesByBackprop, Dropout

GRADIENT_METHODS = [VI, BayesByBackprop, AlphaDivergence, Dropout, IVON]


def trained(net, x, y, loss, steps):
    optimiser = torch.optim.Adam(net.parameters(), 1e-2)
    for _ in range(steps):
        optimiser.zero_grad()
        loss(net(x), y).backward()
        optimiser.step()
    return net


@pytest.mark.parametrize(
    "method",
    [
        VI("full", epochs=700),
        VI("lowrank", rank=2, epochs=700),
        VI(estimator="graves", epochs=700),
        VI(estimator="analytic", epochs=700),
    ],
    ids=["full", "lowrank", "graves", "analytic"],
)
def test_each_kind_of_vi_fits_a_table_and_is_saved(method, tmp_path):
    (x, y), (x_new, y_new) = sine(200), sine(500, seed=1)
    model = dubiety.BayesianRegressor(method, hidden=12).fit(x, y)
    scores = metrics.scores(model.predict_dist(x_new), y_new)
    assert scores["rmse"] < 0.14
    assert 0.83 < scores["coverage"] < 0.99
    model.save(tmp_path / "model.dub")
    loaded = dubiety.load(tmp_path / "model.dub")
    assert (loaded.predict(x_new) == model.predict(x_new)).all()
    assert loaded.posterior_.description_length == model.posterior_.description_length


@pytest.mark.parametrize("method", [*GRADIENT_METHODS, PBP])
def test_trained_weights_keep_their_accuracy_in_regression(method):
    (x, y), (x_new, y_new) = sine(150), sine(500, seed=1)
    net = trained(mlp(1, 30, 30, 1, activation=nn.ReLU), x, 10 * y[:, None], nn.MSELoss(), 200)
    before = (net(x_new)[:, 0] - 10 * y_new).square().mean().sqrt().item()
    options = {"method": method(), "pretrained": True, "effort": "quick"}
    p = dubiety.fit(net, (x, 10 * y), "gaussian", **options).predict(x_new)
    assert metrics.rmse(p, 10 * y_new) < 1.05 * before
    assert 0.8 < metrics.coverage(p, 10 * y_new) < 0.98
    assert p.epistemic_std.mean() > 0.01


@pytest.mark.slow
@pytest.mark.parametrize("method", GRADIENT_METHODS)
@pytest.mark.parametrize("pretrained", [False, True])
def test_a_convolutional_classifier_with_batch_norm(method, pretrained):
    x, y = (torch.as_tensor(part) for part in load_digits(return_X_y=True))
    order = torch.randperm(len(y))
    x, y = x[order].float().reshape(-1, 1, 8, 8) / 16, y[order]
    layers = [nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10)]
    net, least = nn.Sequential(*layers), 0.92
    if pretrained:
        trained(net, x[:800], y[:800], nn.CrossEntropyLoss(), 60).eval()
        least = (net(x[800:]).argmax(1) == y[800:]).float().mean() - 0.01
    options = {"method": method(), "pretrained": pretrained, "effort": "quick"}
    p = dubiety.fit(net, (x[:800], y[:800]), "categorical", **options).predict(x[800:])
    assert (p.probs.argmax(1) == y[800:]).float().mean() > least
    assert p.mutual_information.mean() > 1e-3


@pytest.mark.parametrize("method", [BayesByBackprop(epochs=800), PBP()], ids=["bbb", "pbp"])
def test_pruning_drops_the_weights_of_least_signal(method, tmp_path):
    x = torch.randn(200, 8)
    y = x[:, 1] - x[:, 6] + 3 + 0.1 * torch.randn(200)
    posterior = dubiety.fit(nn.Linear(8, 1), (x, y), "gaussian", method=method)
    posterior.prune(0.75).save(tmp_path / "pruned.dub")
    pruned = dubiety.load(tmp_path / "pruned.dub", nn.Linear(8, 1))
    assert pruned.sample_weights(9)["weight"].any(0)[0].nonzero().flatten().tolist() == [1, 6]
    assert (pruned.signal_to_noise["weight"] > 0).sum() == 2
    assert metrics.rmse(pruned.predict(x), y) < 0.12
    assert posterior.sample_weights(1)["weight"].all()
    with pytest.raises(DubietyError, match="no elbo"):
        _ = pruned.elbo
    with pytest.raises(DubietyError, match="from 0 to 1"):
        posterior.prune(75)


@pytest.mark.parametrize(
    "name", ["pbp", *(pytest.param(m.name, marks=pytest.mark.slow) for m in GRADIENT_METHODS)]
)
def test_a_deep_network_learns_from_a_small_table(name):
    x = torch.randn(550, 4)
    y = (2 * x[:, 0]).sin() + x[:, 1] + 0.2 * torch.randn(550)
    p = dubiety.BayesianRegressor(name).fit(x[:50], y[:50]).predict_dist(x[50:])
    assert metrics.rmse(p, y[50:]) < 0.8 * y.std()
    assert metrics.coverage(p, y[50:]) > 0.75
    if name != "pbp":
        classifier = dubiety.BayesianClassifier(name).fit(x[:50], x[:50, 1] > 0)
        assert classifier.score(x[50:], x[50:, 1] > 0) > 0.85


def test_pbp_predictions_can_be_differentiated():
    x = 5 * torch.randn(60, 3, dtype=torch.float64)
    y = torch.stack([x[:, 0].abs(), x[:, 1] - x[:, 2]], 1) + torch.randn(60, 2)
    net = mlp(3, 7, 5, 2, activation=nn.ReLU).double()
    posterior = dubiety.fit(net, (x, y), "gaussian", method=PBP(temperature=1), effort="quick")

    def moments(at):
        p = posterior.predict(at)
        return p.mean, p.std

    at = x[:4].clone().requires_grad_()
    assert all(part.requires_grad for part in moments(at))
    assert torch.autograd.gradcheck(moments, at)


def test_a_learned_mixture_raises_the_bound():
    x = torch.randn(100, 30)
    data = (x, 5 * x[:, 0] + 0.3 * torch.randn(100))
    fixed, learned = (
        dubiety.fit(
            nn.Linear(30, 1), data, "gaussian", method=BayesByBackprop(epochs=800), prior=prior
        ).elbo
        for prior in (priors.ScaleMixture(narrow=0.1, learn=learn) for learn in (False, True))
    )
    assert learned > fixed + 20


def test_a_flat_prior_survives_an_idle_weight():
    x = torch.randn(30, 2) * torch.tensor([1, 0])
    options = {"method": VI(samples=2), "prior": priors.Flat()}
    p = dubiety.fit(nn.Linear(2, 1), (x, x[:, 0] + torch.randn(30)), "gaussian", **options).predict(
        x
    )
    assert p.std.max() < 2


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize(
    ("net", "options", "message"),
    [
        (mlp(1, 4, 1), {}, "layer '1' is a Tanh"),
        (
            nn.Sequential(nn.Linear(1, 4), nn.LayerNorm(4), nn.Linear(4, 1)),
            {},
            "'1' is a LayerNorm",
        ),
        (Residual(nn.Linear(1, 1)), {}, "forward pass of Residual"),
        (nn.Linear(1, 1), {"likelihood": "student_t"}, "not student_t"),
        (
            nn.Linear(1, 1),
            {"likelihood": likelihoods.Gaussian(noise_prior=torch.distributions.HalfNormal(1.0))},
            "not a noise_prior",
        ),
        (nn.Linear(1, 1), {"prior": priors.Flat()}, "prior='auto' or a Normal"),
        (mlp(1, 3, 3, 1, activation=nn.ReLU), {"method": VI(estimator="analytic")}, "one hidden"),
        (mlp(1, 300, 300, 1), {"method": VI("full")}, "lowrank"),
        (nn.Sequential(nn.LayerNorm(1)), {"method": VI(estimator="local")}, "Linear layer"),
        (nn.Sequential(nn.LayerNorm(1)), {"method": "dropout"}, "weight matrix"),
        (nn.Sequential(nn.Linear(1, 1), nn.Dropout()), {"method": Dropout(temperature=1)}, "own"),
    ],
)
def test_what_a_method_cannot_take_is_refused_by_name(net, options, message):
    with pytest.raises(DubietyError, match=message):
        dubiety.fit(net, sine(20), **{"likelihood": "gaussian", "method": "pbp"} | options)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (VI, {"covariance": "banded"}),
        (VI, {"estimator": "graves", "covariance": "full"}),
        (VI, {"rank": 0}),
        (VI, {"temperature": 0}),
        (BayesByBackprop, {"samples": 0}),
        (AlphaDivergence, {"alpha": float("nan")}),
        (AlphaDivergence, {"samples": 1}),
        (priors.ScaleMixture, {"pi": 1}),
        (priors.ScaleMixture, {"wide": 0.1, "narrow": 0.2}),
    ],
)
def test_bad_options_are_refused(kind, options):
    with pytest.raises(DubietyError, match=next(iter(options))):
        kind(**options)
