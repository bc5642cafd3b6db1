import torch
from support import LinearProblem, mlp, sine

import dubiety


def test_finds_the_mode_of_linear_regression():
    problem = LinearProblem()
    assert problem.whitened(problem.fit("map"), 1).abs().max() < 0.01


def test_pretrained_weights_stay_and_the_noise_is_fitted():
    net, (x, y) = mlp(1, 5, 1), sine(400)
    p = dubiety.fit(net, (x, y), "gaussian", method="map", pretrained=True).predict(x)
    torch.testing.assert_close(p.mean, net(x)[:, 0])
    torch.testing.assert_close(p.std[0], (y - p.mean).square().mean().sqrt(), rtol=0.01, atol=0)
    assert not p.epistemic_std.any()
