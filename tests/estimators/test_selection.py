import numpy as np
import pytest

import dubiety
from dubiety.estimators import selection


def test_a_line_gets_no_hidden_layer_and_a_curve_gets_one(monkeypatch, tmp_path):
    monkeypatch.setattr(selection, "CANDIDATES", ((8,), ()))
    rng = np.random.default_rng(0)
    x, noise = rng.normal(size=(80, 2)), 0.2 * rng.normal(size=80)
    model = dubiety.BayesianRegressor("laplace", "evidence", "quick")
    assert model.fit(x, x @ [1, 2] + noise).fitted_.widths[1:-1] == []
    assert model.fit(x, np.abs(2 * x[:, 0]) + noise).fitted_.widths[1:-1] == [8]
    assert "8, chosen by log evidence" in model.summary()
    model.save(tmp_path / "model.dub")
    np.testing.assert_array_equal(dubiety.load(tmp_path / "model.dub").predict(x), model.predict(x))


@pytest.mark.slow
def test_classes_that_need_a_hidden_layer():
    x = np.random.default_rng(0).normal(size=(600, 2))
    y = x[:, 0] * x[:, 1] > 0
    model = dubiety.BayesianClassifier(hidden="evidence", effort="quick").fit(x[:200], y[:200])
    assert model.fitted_.widths[1:-1]
    assert model.score(x[200:], y[200:]) > 0.9
