"""Leaving rows out of the linearised model."""

import pytest
import torch
from support import LinearProblem
from torch import nn

import dubiety
from dubiety import metrics
from dubiety.data import Data
from dubiety.inference.calibration import Calibration
from dubiety.laplace.leave_one_out import left_out


def test_a_linear_model_agrees_with_refitting():
    problem = LinearProblem()
    found = left_out(problem.fit("laplace"), Data(problem.x, problem.y[:, None]))
    for row in (0, 17):
        others = torch.arange(len(problem.y)) != row
        refitted = problem.fit("laplace", (problem.x[others], problem.y[others]))
        p = refitted.predict(problem.x[row : row + 1])
        assert found.mean[row].item() == pytest.approx(p.mean.item(), abs=1e-5)
        assert found.variance[row].item() == pytest.approx(p.epistemic_std.item() ** 2, rel=1e-5)


def test_a_fit_that_is_too_sure_is_widened_unless_its_prior_was_stated():
    x = torch.randn(2200, 30)
    y = x.sum(1) + torch.randn(2200)
    understated = dubiety.likelihoods.Gaussian(std=0.3)
    automatic, stated = (
        dubiety.fit(nn.Linear(30, 1), (x[:200], y[:200]), understated, method="laplace", prior=p)
        for p in ("auto", dubiety.priors.Normal(1.0))
    )
    assert "by leaving out each of 200 rows" in automatic.summary()
    assert 0.83 < metrics.coverage(automatic.predict(x[200:]), y[200:]) < 0.96
    assert stated.calibration == Calibration()
    assert metrics.coverage(stated.predict(x[200:]), y[200:]) < 0.5
