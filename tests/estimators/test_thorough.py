import numpy as np
import pandas as pd
import pytest
import torch
from support import interrupted_at

import dubiety
from dubiety import BayesianClassifier, BayesianRegressor, metrics
from dubiety.analysis import inspection
from dubiety.data import Data
from dubiety.estimators import thorough
from dubiety.estimators.design import Design
from dubiety.estimators.networks import dense_network
from dubiety.estimators.recipe import Recipe
from dubiety.inference import starts
from dubiety.likelihoods import Gaussian, Heteroscedastic, StudentT
from dubiety.methods import MAP
from dubiety.model.build import build_model
from dubiety.priors import Hierarchical
from dubiety.sampling import blend
from dubiety.tables.encode import Encoder
from dubiety.tables.knots import Knotted

pytestmark = pytest.mark.filterwarnings("ignore::dubiety.sampling.diagnostics.SamplingWarning")


def batches(rows, seed):
    """A line, plus an offset for each of 60 settings, which no smooth curve follows."""
    rng = np.random.default_rng(seed)
    setting, x = rng.integers(60, size=rows), rng.normal(size=rows)
    y = x + np.random.default_rng(99).normal(size=60)[setting] + rng.normal(0, 0.2, rows)
    return pd.DataFrame({"setting": setting / 10, "x": x, "side": rng.choice(["l", "r"], rows)}), y


@pytest.fixture(scope="module")
def short():
    """Chains of few steps."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(thorough, "usual_steps", lambda *_: 600)
        yield


@pytest.fixture(scope="module")
def model(short):
    return BayesianRegressor(hidden=12, effort="thorough").fit(*batches(900, 0))


def test_knots_interpolate_and_a_gap_touches_none():
    frame = pd.DataFrame({"a": [*np.arange(9.0) ** 2, np.nan]})
    encoder = Encoder.of(frame)
    plain = encoder.encode(frame)
    encoder.columns = [column := Knotted.at_quantiles(encoder.columns[0], plain[:9, 0], [3, 5])]
    encoded = encoder.encode(pd.DataFrame({"a": [*frame["a"], 1e3]}))
    np.testing.assert_array_equal(encoded[:10, :2], plain[:, :2])
    for grid, span in zip(column.grids, column.spans, strict=True):
        np.testing.assert_allclose(encoded[:9, span] @ grid, plain[:9, 0], atol=1e-6)
        np.testing.assert_allclose(encoded[:, span].sum(1), [1] * 9 + [0, 1], atol=1e-6)
        assert encoded[10, span][-1] == 1


@pytest.mark.parametrize("likelihood", [StudentT(heteroscedastic=True), Heteroscedastic()])
def test_a_level_chain_predicts_the_same_as_a_state_of_the_flexible_model(likelihood):
    data = Data(torch.randn(60, 3), torch.stack([torch.randn(60), torch.arange(60) % 4], 1))
    model = build_model(dense_network([3, 5, 4], "relu"), data, likelihood, Hierarchical())
    level = blend._levelled(model)
    draws = starts.initial(level, 3, torch.Generator().manual_seed(0))

    def density(model, states):
        f = model.network.forward_all(states, model.data.x)
        return model.likelihood.given(f, states[:, model.network.size :]).log_prob(model.data.y)

    converted = blend._as_flexible(model, level, draws[None])[0]
    torch.testing.assert_close(density(model, converted), density(level, draws))


def test_whitening_and_units_are_folded_into_the_weights():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(400, 1)) + rng.normal(0, 0.1, (400, 2)), columns=[*"ab"])
    y = (500 + 70 * frame["a"] - 60 * frame["b"]).to_numpy()
    encoder = Encoder.of(frame)
    x = encoder.encode(frame)
    recipe = Recipe(encoder, Gaussian(std=0.1), Hierarchical(), torch.device("cpu"), 0, None, ())
    design = Design("smooth", encoder, "relu", whitened=True)
    posterior = design.fit(recipe, x, y, method=MAP(epochs=200))
    np.testing.assert_allclose(posterior.predict(x).mean, y, atol=0.1)


def test_detail_along_one_number_gets_fine_knots_and_is_learned(model):
    setting, x, _ = model.encoder_.columns
    assert [len(setting.grids), len(x.grids)] == [2, 1]
    assert model.posterior_.notes["design"].startswith("knotted")
    frame, y = batches(2000, 1)
    predictive = model.predict_dist(frame)
    assert metrics.rmse(predictive, y) < 0.26
    assert 0.85 < metrics.coverage(predictive, y) < 0.96


def test_a_thorough_fit_is_saved_and_inspected_like_any_other(model, tmp_path):
    frame = batches(50, 1)[0]
    model.save(tmp_path / "model.dub")
    loaded = dubiety.load(tmp_path / "model.dub")
    np.testing.assert_array_equal(loaded.predict(frame), model.predict(frame))
    assert list(inspection.relevance(loaded, frame))[-1] == "side"
    effect = inspection.effect(loaded, frame, "x")
    assert np.polyfit(effect.points, effect.mean[:, 0], 1)[0] == pytest.approx(1, abs=0.1)
    assert len(dubiety.suggest(loaded, frame, 3)) == 3
    assert loaded.encoder_.fingerprint.share(loaded.encode(batches(900, 0)[0])) == 1
    assert not loaded.unusual(frame[frame["x"].abs() < 2]).any()


def test_sampled_weights_give_the_predictions_from_encoded_rows(model):
    frame, total = batches(20, 1)[0], model.posterior_.states[..., 0].numel()
    weights, x = model.posterior_.sample_weights(total), torch.from_numpy(model.encode(frame))
    network = dense_network(model.fitted_.widths, model.fitted_.activation)
    outputs = torch.vmap(lambda w: torch.func.functional_call(network, w, x))(weights)
    np.testing.assert_allclose(outputs.mean(0)[:, 0], model.predict(frame), atol=1e-3)


@pytest.mark.slow
def test_classes_and_several_targets(short):
    (frame, y), (new, truth) = batches(900, 0), batches(1000, 1)
    classifier = BayesianClassifier(effort="thorough").fit(frame, np.where(y > 0, "up", "down"))
    assert classifier.score(new, np.where(truth > 0, "up", "down")) > 0.88
    regressor = BayesianRegressor(effort="thorough", activation="tanh")
    regressor.fit(frame, np.stack([y, 100 - 50 * y], 1))
    assert regressor.fitted_.activation == "tanh"
    assert regressor.score(new, np.stack([truth, 100 - 50 * truth], 1)) > 0.95


@pytest.mark.slow
def test_outliers_keep_constant_noise_out():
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
    assert "constant normal noise" not in model.summary()
    assert np.abs(model.predict(x) - np.sin(x[:, 0])).mean() < 0.02
    # The default gives the outliers a hump, which moves its mean but not its median.
    median = BayesianRegressor().fit(x, y).predict_dist(x).quantile(0.5).numpy()
    assert np.abs(median - np.sin(x[:, 0])).mean() < 0.02


@pytest.mark.slow
def test_an_interrupted_fit_resumes_to_the_same_result(model, tmp_path, monkeypatch):
    frame, y = batches(900, 0)

    def fit(checkpoint):
        return BayesianRegressor(hidden=12, effort="thorough").fit(frame, y, checkpoint=checkpoint)

    again, runs, _ = interrupted_at(monkeypatch, tmp_path / "progress", 700, fit)
    assert runs > 2
    np.testing.assert_array_equal(again.predict(frame), model.predict(frame))


@pytest.mark.slow
@pytest.mark.parametrize("column", [["a", "b"] * 60, [1.0] * 120, [0, 1, 1, 1] * 30])
@pytest.mark.parametrize("spread", [0, 1])
def test_tables_with_nothing_to_knot_or_nothing_to_learn(short, column, spread):
    frame, y = pd.DataFrame({"c": column}), np.random.default_rng(0).normal(7, spread, 120)
    model = BayesianRegressor(hidden=4, effort="thorough").fit(frame, y)
    np.testing.assert_allclose(model.predict(frame), 7, atol=0.01 + 0.4 * spread)
