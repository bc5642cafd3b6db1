import torch
from support import LinearProblem, mlp, sine

import dubiety
from dubiety.methods import MAP


def test_finds_the_mode_of_linear_regression():
    problem = LinearProblem()
    assert problem.whitened(problem.fit("map"), 1).abs().max() < 0.01


def test_pretrained_weights_stay_and_the_noise_is_fitted():
    net, (x, y) = mlp(1, 5, 1), sine(400)
    p = dubiety.fit(net, (x, y), "gaussian", method="map", pretrained=True).predict(x)
    torch.testing.assert_close(p.mean, net(x)[:, 0])
    torch.testing.assert_close(p.std[0], (y - p.mean).square().mean().sqrt(), rtol=0.01, atol=0)
    assert not p.epistemic_std.any()


def test_other_devices_train_alike(monkeypatch):
    net, data = mlp(1, 5, 2, activation=torch.nn.ELU).double(), sine(50)

    def weights():
        return dubiety.fit(net, data, "heteroscedastic", method=MAP(epochs=30)).sample_weights(1)

    expected = weights()
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    torch.testing.assert_close(weights(), expected)


def test_a_pretrained_noise_head_is_not_counted_twice():
    net, x = torch.nn.Linear(1, 2), torch.randn(2000, 1)
    net.load_state_dict({"weight": torch.tensor([[1.0], [0]]), "bias": torch.tensor([0, -2.3])})
    data = x, x + 0.1 * torch.randn_like(x)
    p = dubiety.fit(net, data, "heteroscedastic", method="map", pretrained=True).predict(x)
    assert (p.std / 0.1 - 1).abs().max() < 0.05


def test_a_deep_network_does_not_collapse_on_few_rows():
    x = torch.randn(50, 2)
    y = 3 * x[:, 0] + 20 * (x[:, 1] > 0) + torch.randn(50)
    assert dubiety.BayesianRegressor("map").fit(x, y).score(x, y) > 0.95
    assert dubiety.BayesianClassifier("map").fit(x, y > 10).score(x, y > 10) > 0.95


def test_an_overfitted_network_does_not_claim_to_have_no_noise():
    x = torch.randn(1100, 10)
    y = x[:, 0] + torch.randn(1100)
    net = mlp(10, 50, 1, activation=torch.nn.ReLU)
    p = dubiety.fit(net, (x[:100], y[:100]), "gaussian", method="map").predict(x[100:])
    assert dubiety.metrics.coverage(p, y[100:]) > 0.8
    assert dubiety.metrics.log_likelihood(p, y[100:]) > -2.2
