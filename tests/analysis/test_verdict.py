"""The verdict, on predictions whose faults are known exactly."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats

from dubiety import metrics
from dubiety.analysis import baselines, splits
from dubiety.analysis.averages import Averages
from dubiety.analysis.baselines import BLIND, LINEAR, TREES, Atoms, Baselines
from dubiety.analysis.cross_validation import MODEL, Evaluation
from dubiety.analysis.observed import Observed
from dubiety.analysis.report import breakdown
from dubiety.analysis.report.verdict import Verdict
from dubiety.analysis.scoring import Scored
from dubiety.model.distributions.counts import Counts
from dubiety.model.distributions.observation import Choices, LocationScale
from dubiety.model.predictive import Blocks, Predictive

NO_SAMPLER = SimpleNamespace(posterior_=SimpleNamespace(results={}))
GRID = (np.arange(400)[:, None] + 0.5) / 400


def predictive(kind, *parameters, **options):
    tensors = [torch.as_tensor(np.array(p), dtype=torch.float64) for p in parameters]
    tensors = [t[None, :, None] if kind is not Atoms else t[..., None] for t in tensors]
    count = tensors[0].shape[1]
    blocks = Blocks(lambda rows: kind(*(t[:, rows] for t in tensors)), count, 8, count)
    return Predictive(blocks, (), torch.float64, **options)


def normal(loc, scale):
    return predictive(LocationScale, *np.broadcast_arrays(loc, scale))


def chances(p):
    return predictive(Choices, np.log(np.stack([1 - p, p], 1)), classes=[0, 1])


def claims(x, u):
    chance = special.expit(1.5 * x - 2)
    return np.where(u > 1 - chance, -900 * np.log((1 - u) / chance), 0)


# Each gives the targets at an input `x` and uniform noise `u`, and their true distribution.
SHAPES = {
    "normal": lambda x, u: (2 * x + special.ndtri(u), normal(2 * x, 1)),
    "counts": lambda x, u: (stats.poisson.ppf(u, np.exp(x - 1.5)), predictive(Counts, x - 1.5)),
    "claims": lambda x, u: (claims(x, u), predictive(Atoms, claims(x, GRID))),
    "capped": lambda x, u: (
        np.minimum(x + special.ndtri(u), 0),
        predictive(Atoms, np.minimum(x + special.ndtri(GRID), 0)),
    ),
    "rare class": lambda x, u: (
        (u < special.expit(2 * x - 3)).astype(int),
        chances(special.expit(2 * x - 3)),
    ),
}


def drawn(rows=1000, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=rows).clip(-2.5, 2.5), rng.random(rows)


def evaluation(ours, y, rivals=None, **roles):
    rows = Observed.of(pd.DataFrame({"x": np.zeros(len(y))}), y, **roles)
    x = np.zeros((len(y), 1))
    blind = Baselines(rows, x, [], ours.classes).predict(BLIND, x, rows.exposures)
    return Evaluation({MODEL: ours, **(rivals or {}), BLIND: blind}, rows, "", NO_SAMPLER)


def verdict(*arguments, **options):
    return Verdict.of(evaluation(*arguments, **options), NO_SAMPLER)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_true_distribution_passes(shape):
    found = [verdict(*SHAPES[shape](*drawn(600, seed))[::-1]) for seed in range(8)]
    assert [each.headline for each in found if each.grade != "good"] == []


@pytest.mark.parametrize("shape", SHAPES)
def test_knowing_the_shape_alone_is_no_skill(shape):
    y, truth = SHAPES[shape](np.zeros(1000), drawn()[1])
    assert "no gain over guessing" in verdict(truth, y).headline


def test_a_biased_mean_fails_although_its_intervals_hold():
    x, u = drawn()
    y = np.where(u < 0.06, -1000, 100 + 200 * x + 10 * special.ndtri(drawn(seed=1)[1]))
    found = evaluation(normal(100 + 200 * x, 10), y)
    assert Verdict.of(found, NO_SAMPLER).headline.endswith("it is biased high.")
    total = breakdown.totals(found).lines[0]
    assert total.flagged
    assert float(total.cells[1].replace(",", "")) == pytest.approx(y.sum(), rel=0.005)
    y, _ = SHAPES["rare class"](x, u)
    assert verdict(chances(special.expit(2 * x - 2)), y).headline.endswith("it is biased.")


def test_rows_that_happen_to_lack_the_rare_large_values_show_no_bias():
    x, u = drawn()
    truth = np.exp(x + special.ndtri(GRID)) + 1000 * (GRID > 0.9975)
    found = evaluation(predictive(Atoms, truth), np.exp(x + special.ndtri(u)))
    found.predictions[BLIND] = predictive(Atoms, truth[:, :1].repeat(1000, 1))
    assert "could be chance" in Verdict.of(found, NO_SAMPLER).findings[1].text


def test_a_few_wild_predictions_fail_against_a_constant():
    x, u = drawn()
    mean = 2 * x + np.r_[60, -60, np.zeros(998)]
    found = verdict(normal(mean, 1), 2 * x + special.ndtri(u))
    assert (found.grade, "than a constant's" in found.headline) == ("bad", True)


def test_right_at_one_level_is_not_enough():
    x, u = drawn()
    humps = np.where(u < 0.5, -1, 1) + 0.1 * special.ndtri(drawn(seed=1)[1])
    skewed = -np.log(u) - 1
    for noise, scale, fault in ((humps, 0.686, "80% intervals"), (skewed, 0.8, "quantile")):
        ours, y = normal(4 * x, scale), 4 * x + noise
        assert metrics.coverage(ours, y) == pytest.approx(0.9, abs=0.03)
        found = verdict(ours, y)
        assert found.grade != "good"
        assert any(fault in each.text and each.fault for each in found.findings)


def test_a_much_better_baseline_is_never_about_as_well():
    x, u = drawn()
    y = 5 * x + special.ndtri(u)
    for rows in (2, 400):  # a gap that could be chance, and one that could not
        off = np.where(np.arange(1000) < rows, (-1) ** np.arange(1000) * np.sqrt(3000 / rows), 0)
        ours = normal(5 * x + off, np.hypot(1, off))
        text = verdict(ours, y, {LINEAR: normal(5 * x, 1)}).findings[-1].text
        assert ("scored better" if rows == 2 else "does much better") in text
    alike = verdict(normal(5 * x, 1), y, {TREES: normal(5 * x + 0.1, 1)})
    assert "about as well" in alike.findings[-1].text


def test_weights_count_as_copies_and_can_change_the_verdict():
    x, u = drawn()
    y, copies = 2 * x + special.ndtri(u), np.arange(1000) % 3
    found = metrics.scores(normal(x, 1), y, sample_weight=1000 * copies)
    assert found == pytest.approx(metrics.scores(normal(x.repeat(copies), 1), y.repeat(copies)))
    shifted = y + np.where(copies == 0, 0.7, -0.35)
    ours = normal(2 * x, 1.12)
    assert verdict(ours, shifted).grade == "good"
    assert "biased low" in verdict(ours, shifted, weight=1 + 20 * (copies == 0)).headline


def test_censored_rows_are_scored_by_survival_and_are_no_misses():
    x, u = drawn()
    real, limit = 2 * x + special.ndtri(u), 2 * drawn(seed=1)[0]
    y, censored = np.minimum(real, limit), real > limit
    scored = Scored(normal(2 * x, 1), y, censored=censored)
    truth = stats.norm(2 * x)
    expected = np.where(censored, truth.logsf(y), truth.logpdf(y))
    np.testing.assert_allclose(scored.log_likelihood, expected, atol=1e-9)
    assert scored.summary()["coverage"] == pytest.approx(0.9, abs=0.02)
    assert verdict(normal(2 * x, 1), y, censored=censored).grade == "good"
    assert verdict(normal(2 * x, 1), y).grade == "bad"
    assert verdict(normal(2 * x - 1, 1), y, censored=censored).grade != "good"
    count = Scored(predictive(Counts, [0.0]), [2], censored=np.array([True]))
    assert count.log_likelihood == pytest.approx(stats.poisson.logsf(1, 1))


def test_copies_of_a_row_add_no_precision():
    values = drawn(50)[0]
    alone = Averages(np.ones(50)).estimate(values)
    assert alone.error == pytest.approx(stats.sem(values))
    copied = Averages(np.ones(500), np.arange(50).repeat(10)).estimate(values.repeat(10))
    assert (copied.error, copied.df) == pytest.approx((alone.error, 49))
    hits = (np.arange(50) < 40).astype(float)
    assert Averages(np.ones(50)).chance_of_so_few(hits, 0.9) == pytest.approx(
        stats.binom.cdf(40, 50, 0.9)
    )


def test_a_density_is_not_set_beside_a_probability():
    for shape, comparable in (("normal", True), ("counts", False), ("capped", False)):
        scores = evaluation(*SHAPES[shape](*drawn())[::-1]).scores()
        assert np.isfinite(scores[BLIND]["log_likelihood"]) == comparable


def test_the_constant_is_the_empirical_distribution():
    y = claims(*drawn(256))
    found = evaluation(normal(0 * y, 1), y).scored[BLIND]
    distances = np.abs(y[:, None] - y)
    np.testing.assert_allclose(found.loss, distances.mean(1) - distances.mean() / 2)
    # By Kaplan and Meier, the censored 2 hands its quarter on to the 3 and the 4.
    atoms = baselines.atoms_of(np.arange(1.0, 5), np.ones(4), np.arange(4) == 1)
    assert dict(zip(*np.unique(atoms, return_counts=True), strict=True)) == {1: 64, 3: 96, 4: 96}


@pytest.mark.parametrize("name", [LINEAR, TREES, BLIND])
def test_baselines_honour_weights_and_exposure(name):
    rng = np.random.default_rng(0)
    x, exposure, heavy = rng.normal(size=(2000, 1)), rng.uniform(1, 9, 2000), rng.random(2000) < 0.5
    y = rng.poisson(exposure * np.where(heavy, 4, 2))
    rows = Observed.of(x, y, exposure=exposure, weight=1 + 8 * heavy)
    fits = Baselines(rows, x, splits.split(rows, False, 1, 0), None)
    mean = fits.predict(name, x[:200], np.full(200, 10.0)).mean.mean()
    assert float(mean) == pytest.approx(38, rel=0.03)
