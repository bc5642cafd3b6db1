import numpy as np
import pandas as pd
import pytest
from support import interrupted_at, settings_table

import dubiety
from dubiety import BayesianClassifier, BayesianRegressor, metrics
from dubiety.analysis import inspection
from dubiety.likelihoods import StudentT
from dubiety.sampling import rounds

pytestmark = pytest.mark.filterwarnings("ignore::dubiety.sampling.diagnostics.SamplingWarning")


@pytest.fixture(scope="module")
def short():
    """Chains of few steps."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rounds, "_first_steps", lambda *_: 300)
        yield


@pytest.fixture(scope="module")
def model(short):
    return BayesianRegressor(hidden=12, effort="thorough").fit(*settings_table(900, 0))


def test_detail_along_one_number_is_learned(model):
    assert "held-out rows (smooth" in model.posterior_.notes["recipe"]
    assert model.fitted_.widths[1:-1] == [12]
    frame, y = settings_table(2000, 1)
    predictive = model.predict_dist(frame)
    assert metrics.rmse(predictive, y) < 0.26
    assert 0.85 < metrics.coverage(predictive, y) < 0.96


def test_a_recipe_that_is_clearly_better_is_chosen(short):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (1500, 4))
    y = np.sin(3 * x[:, 0] * x[:, 1]) * np.cos(3 * x[:, 2] + x[:, 3]) + rng.normal(0, 0.01, 1500)
    model = BayesianRegressor(effort="thorough", likelihood="gaussian").fit(x, y)
    assert model.posterior_.notes["recipe"].startswith("smooth")
    assert model.fitted_.activation == "silu"


def test_a_thorough_fit_is_saved_and_inspected_like_any_other(model, tmp_path):
    frame = settings_table(50, 1)[0]
    model.save(tmp_path / "model.dub")
    loaded = dubiety.load(tmp_path / "model.dub")
    np.testing.assert_array_equal(loaded.predict(frame), model.predict(frame))
    assert list(inspection.relevance(loaded, frame))[-1] == "side"
    effect = inspection.effect(loaded, frame, "x")
    assert np.polyfit(effect.points, effect.mean[:, 0], 1)[0] == pytest.approx(1, abs=0.1)
    assert len(dubiety.suggest(loaded, frame, 3)) == 3
    assert loaded.encoder_.fingerprint.share(loaded.encode(settings_table(900, 0)[0])) == 1
    assert not loaded.unusual(frame[frame["x"].abs() < 2]).any()


@pytest.mark.slow
def test_classes_and_several_targets(short):
    (frame, y), (new, truth) = settings_table(900, 0), settings_table(1000, 1)
    classifier = BayesianClassifier(effort="thorough").fit(frame, np.where(y > 0, "up", "down"))
    assert classifier.score(new, np.where(truth > 0, "up", "down")) > 0.88
    regressor = BayesianRegressor(effort="thorough", activation="tanh")
    regressor.fit(frame, np.stack([y, 100 - 50 * y], 1))
    assert regressor.fitted_.activation == "tanh"
    assert regressor.score(new, np.stack([truth, 100 - 50 * truth], 1)) > 0.95


@pytest.mark.slow
def test_outliers_do_not_move_the_fit():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (1000, 2))
    y = (
        np.sin(x[:, 0])
        + rng.normal(0, 0.05, 1000)
        + rng.normal(0, 5, 1000) * (x[:, 1] * 1e3 % 1 < 0.05)
    )
    model = BayesianRegressor(effort="thorough", likelihood=StudentT(heteroscedastic=True)).fit(
        x, y
    )
    assert np.abs(model.predict(x) - np.sin(x[:, 0])).mean() < 0.02
    # The default gives the outliers a hump, which moves its mean but not its median.
    median = BayesianRegressor().fit(x, y).predict_dist(x).quantile(0.5).numpy()
    assert np.abs(median - np.sin(x[:, 0])).mean() < 0.02


@pytest.mark.slow
def test_an_interrupted_fit_resumes_to_the_same_result(model, tmp_path, monkeypatch):
    frame, y = settings_table(900, 0)

    def fit(checkpoint):
        return BayesianRegressor(hidden=12, effort="thorough").fit(frame, y, checkpoint=checkpoint)

    steps = interrupted_at(monkeypatch, tmp_path / "whole", 10**9, fit)[2]
    again, runs, _ = interrupted_at(monkeypatch, tmp_path / "progress", steps // 3 + 4, fit)
    assert runs > 2
    np.testing.assert_array_equal(again.predict(frame), model.predict(frame))


@pytest.mark.slow
@pytest.mark.parametrize("column", [["a", "b"] * 60, [1.0] * 120, [0, 1, 1, 1] * 30])
@pytest.mark.parametrize("spread", [0, 1])
def test_tables_with_nothing_to_knot_or_nothing_to_learn(short, column, spread):
    frame, y = pd.DataFrame({"c": column}), np.random.default_rng(0).normal(7, spread, 120)
    model = BayesianRegressor(hidden=4, effort="thorough").fit(frame, y)
    np.testing.assert_allclose(model.predict(frame), 7, atol=0.01 + 0.4 * spread)
