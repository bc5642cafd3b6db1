import numpy as np
import pytest
import torch
from torch import nn

import dubiety
from dubiety import DubietyError, likelihoods


def problem(kind):
    """A model that is wrong and too sure, and 3,000 new rows."""
    x = torch.randn(3030, 2)
    signal = x[:, 0] + torch.randn(3030)
    y, likelihood, outputs = {
        "gaussian": (signal**3, likelihoods.Gaussian(std=0.01), 1),
        "poisson": ((2 * signal).exp().floor().clamp(max=50), "poisson", 1),
        "categorical": (torch.bucketize(signal, torch.tensor([-1.0, 0, 1])), "categorical", 4),
        "bernoulli": ((signal > 0).float(), "bernoulli", 1),
    }[kind]
    line = nn.Linear(2, outputs)
    posterior = dubiety.fit(line, (x[:30], y[:30]), likelihood, method="map", effort="quick")
    return posterior, x[30:], y[30:]


def held(calibrated, x, y, level):
    if calibrated.model.predict(x[:1]).is_classification:
        return calibrated.sets(x, level).gather(1, y.long()[:, None]).double().mean()
    lower, upper = calibrated.interval(x, level)
    return ((lower <= y) & (y <= upper)).double().mean()


@pytest.mark.parametrize("kind", ["gaussian", "poisson", "categorical", "bernoulli"])
def test_a_wrong_model_reaches_its_level(kind):
    posterior, x, y = problem(kind)
    calibrated = dubiety.calibrate(posterior, x[:1500], y[:1500])
    assert 0.875 < held(calibrated, x[1500:], y[1500:], 0.9) < 0.94


def test_coverage_is_exact_over_the_choice_of_the_new_row():
    """Of 20 rows, each left out in turn, exactly 18 fall inside the others' 90% interval."""
    posterior, x, y = problem("gaussian")
    rows = torch.arange(20)
    inside = [
        held(
            dubiety.calibrate(posterior, x[:20][rows != i], y[:20][rows != i]), x[[i]], y[[i]], 0.9
        )
        for i in range(20)
    ]
    assert sum(inside) == 18


def test_an_estimator_gives_arrays_that_respect_a_positive_target():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(400, 1)), rng.lognormal(0, 1.2, 400)
    model = dubiety.BayesianRegressor("map", 2, "quick").fit(x[:100], y[:100])
    calibrated = dubiety.calibrate(model, x[100:], y[100:])
    lower, upper = calibrated.interval(x[:3], 0.99)
    assert isinstance(lower, np.ndarray)
    assert ((lower >= 0) & (upper > 8)).all()
    with pytest.raises(DubietyError, match="at least 999 held-out rows, and there are 300"):
        calibrated.interval(x, 0.999)
    with pytest.raises(DubietyError, match="use interval"):
        calibrated.sets(x)
