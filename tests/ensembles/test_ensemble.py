import pytest
import torch
from support import mlp, model_of, sine
from torch import nn

import dubiety
from dubiety import likelihoods, metrics, priors
from dubiety.inference import starts
from dubiety.methods import Ensemble
from dubiety.runtime import randomness


def test_every_random_tensor_starts_differently_in_every_member():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    net = nn.Sequential(layer, nn.PReLU(), nn.Flatten(), nn.Linear(24, 1))
    with torch.no_grad():
        model = model_of(net, torch.randn(12, 3, 8), torch.randn(12))
        states = starts.dispersed(model, 4, randomness.seeded(0))
    for name, tensor in model.network.layout.unflatten(states).items():
        assert torch.pdist(tensor.reshape(4, -1)).min() > 0, name


def test_a_weight_that_the_data_leave_free_keeps_the_priors_spread():
    x = torch.randn(60, 2) * torch.tensor([1, 0])
    data, noise = (x, x[:, 0]), likelihoods.Gaussian(std=0.1)

    def spread(anchored):
        method = Ensemble(members=300, anchored=anchored, epochs=500)
        posterior = dubiety.fit(
            nn.Linear(2, 1), data, noise, method=method, prior=priors.Normal(0.7)
        )
        return posterior.sample_weights(300)["weight"].std(0)[0].tolist()

    assert spread(True) == pytest.approx([0, 0.7], abs=0.08)
    assert spread(False) == pytest.approx([0, 0], abs=0.02)


class Radial(nn.Module):
    """Fixed bumps on [-6, 6], under a linear layer."""

    def __init__(self):
        super().__init__()
        self.out = nn.Linear(25, 1, bias=False)

    def forward(self, x):
        return self.out((-2 * (x - torch.linspace(-6, 6, 25)) ** 2).exp())


def test_anchors_help_an_rbf_network_as_far_as_its_features_reach():
    def spread(anchored):
        method, noise = (
            Ensemble(members=6, anchored=anchored, epochs=250),
            likelihoods.Gaussian(std=0.1),
        )
        posterior = dubiety.fit(Radial(), sine(60), noise, method=method, prior=priors.Normal(0.5))
        return posterior.predict([[0.0], [5.5], [20.0]]).epistemic_std

    (inside, outside, beyond), plain = spread(True), spread(False)
    assert outside > 0.3 > 5 * inside
    assert plain[1] < 0.03
    assert beyond == plain[2] == 0


def test_noise_is_not_read_from_overfitted_residuals():
    scores = []
    for _ in range(4):  # 40 rows held out give the noise only to a tenth
        x, x_new = torch.randn(80, 10), torch.randn(1000, 10)
        y, y_new = (v[:, 0] + torch.randn(len(v)) for v in (x, x_new))
        net = mlp(10, 50, 1, activation=nn.ReLU)
        p = dubiety.fit(net, (x, y), "gaussian", method="ensemble", effort="quick").predict(x_new)
        scores.append([metrics.coverage(p, y_new), metrics.log_likelihood(p, y_new)])
    coverage, log_likelihood = torch.tensor(scores).mean(0)
    assert 0.83 < coverage < 0.97
    assert log_likelihood > -1.7


def test_random_labels_get_no_confidence():
    x, y = torch.randn(200, 10), torch.randint(2, (200,))
    net = mlp(10, 50, 2, activation=nn.ReLU)
    posterior = dubiety.fit(net, (x, y), "categorical", method="ensemble", effort="quick")
    assert posterior.predict(torch.randn(500, 10)).probs.log().mean() > -0.9


@pytest.mark.parametrize(("rows", "count"), [(3, 4), (30, 1), (30, 25)])
def test_few_rows_and_any_number_of_members(rows, count):
    method = Ensemble(members=count, epochs=100)
    p = dubiety.fit(mlp(1, 8, 1), sine(rows), "student_t", method=method).predict(sine(5)[0])
    assert 0 < p.std.min() <= p.std.max() < 10


def test_pretrained_members_part_but_still_fit():
    (x, y), net = sine(100), mlp(1, 12, 1)
    trained = dubiety.fit(net, (x, y), "gaussian", method="map").sample_weights(1)
    net.load_state_dict({name: tensor[0] for name, tensor in trained.items()})
    method = Ensemble(members=4, epochs=200)
    posterior = dubiety.fit(net, (x, y), "gaussian", method=method, pretrained=True)
    assert metrics.rmse(posterior.predict(x), y) < 0.13
    assert posterior.predict([[9.0]]).epistemic_std > 0.02


@pytest.mark.parametrize("anchored", [True, False])
def test_a_deep_network_on_few_rows_does_not_collapse(anchored):
    model = dubiety.BayesianRegressor(Ensemble(anchored=anchored), effort="quick").fit(*sine(50))
    assert model.score(*sine(200, seed=1)) > 0.9
