"""The compiled moments and quantiles are those of the torch formulas."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from mixtures import KINDS, made
from scipy import stats
from support import BRIEF

from dubiety import BayesianRegressor
from dubiety.model.distributions.compiled import tails
from dubiety.model.distributions.compiled.deferred import Deferred
from dubiety.model.distributions.support import Support
from dubiety.model.distributions.transform import Transform
from dubiety.model.likelihoods import Gaussian, Heteroscedastic, StudentT
from dubiety.model.likelihoods.separate import Separate
from dubiety.model.predictor import Predictor
from dubiety.model.standardisation import Affine, Units

LEVELS = [1e-6, 0.05, 0.3, 0.5, 0.95, 1 - 1e-6]


def both(likelihood, f, h, units=None):
    predictor = Predictor(None, likelihood, Units(targets=units), ())
    return predictor.deferred(f.float(), h.float()), predictor.given(f.float(), h.float())


def assert_agree(quick, plain, step=0.0):
    ours, theirs = quick.moments(), plain.moments()
    variance = theirs[1] + theirs[2]
    assert ((ours[0] - theirs[0]).abs() <= 2e-4 * variance.sqrt()).all()
    assert ((ours[1:] - theirs[1:]).abs() <= 2e-4 * variance).all()
    ours, theirs = quick.quantiles(LEVELS), plain.quantiles(LEVELS)
    misses = (ours - theirs).abs() / (variance.sqrt() + (theirs - theirs[3]).abs())
    if step:  # a latent value on the edge of a cell may round either way
        assert (misses > 2e-4).double().mean() < 0.005
        misses = misses.masked_fill((ours - theirs).abs() <= step, 0)
    assert misses.max() < 2e-4


@pytest.fixture
def no_torch(monkeypatch):
    monkeypatch.delattr(Deferred, "_plain")


@pytest.mark.usefixtures("no_torch")
@pytest.mark.parametrize(("kind", "count"), list(itertools.product(KINDS, [1, 3])))
def test_mixtures(kind, count):
    likelihood, f, h = made(kind, count, 150, draws=4)
    quick, plain = both(likelihood, 2 * f, 3 * h)
    assert isinstance(quick, Deferred)
    assert_agree(quick, plain, likelihood.support.step)


@pytest.mark.usefixtures("no_torch")
@pytest.mark.parametrize(
    "likelihood",
    [Gaussian(), Gaussian(0.3), Heteroscedastic(), StudentT(2.5), StudentT(heteroscedastic=True)],
    ids=repr,
)
def test_a_location_and_a_scale(likelihood):
    y = (3 * torch.randn(200, 1)).round()
    likelihood = likelihood.bind(y, torch.ones(1))
    f = torch.randn(5, 150, likelihood.outputs(y))
    h = likelihood.start(f, y[:150])
    units = Affine(torch.tensor([1e9]).double(), torch.tensor([7.0]).double())
    quick, plain = both(likelihood, f, h + 2 * torch.randn_like(h), units)
    assert isinstance(quick, Deferred)
    assert_agree(quick, plain)


@pytest.mark.usefixtures("no_torch")
@pytest.mark.parametrize("saturation", [None, 0.7])
def test_exposure_and_several_targets(saturation):
    likelihood, f, h = made("amounts", 3, 40)
    part = replace(likelihood, saturation=saturation, exposure=2.0)
    pair = both(Separate((part, part)), torch.cat([f, -f], 2), torch.cat([h, h], 1))
    exposure = 4 * torch.rand(40, 1).double() + 0.01
    assert isinstance(pair[0].parts[1], Deferred)
    assert_agree(*(family.exposed(exposure) for family in pair))


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_does_not_depend_on_the_others(kind):
    likelihood, f, h = made(kind, 3, 300)
    whole = both(likelihood, f, h)[0]
    for rows in ([7], torch.randperm(300)[:141]):
        part = both(likelihood, f[:, rows], h)[0]
        assert part.moments().equal(whole.moments()[:, rows])
        assert part.quantiles(LEVELS).equal(whole.quantiles(LEVELS)[:, rows])


@pytest.mark.usefixtures("no_torch")
def test_the_regressor_predicts_by_the_kernels():
    x = np.linspace(-1, 1, 100)[:, None]
    y = np.random.default_rng(0).gamma(0.7, np.exp(x[:, 0]))
    model = BayesianRegressor(BRIEF, 6, likelihood=made("amounts", 3, 1)[0]).fit(x, y)
    with pytest.raises(AttributeError, match="_plain"):
        model.predict_dist(x).cdf(1)
    (mean, std), (lower, upper) = model.predict(x, return_std=True), model.predict_interval(x)
    assert ((lower <= mean) & (mean + std / 10 < upper)).all()


def test_rows_beyond_single_precision_come_from_torch():
    likelihood, f, h = made("plain", 1, 4)
    f[:, 1, 0] *= 1e5
    f[:, 2, 0] += 1e6
    f[:, 3, 0] *= 1e25
    narrow = replace(likelihood, transform=Transform(0, 1, 0, 1e7, 13.8, 1e-5))
    near_one = replace(likelihood, transform=Transform(0, 1, None, centre=14))
    for form, rows in ((likelihood, 4), (narrow, 1), (near_one, 1)):
        quick, plain = both(form, f[:, :rows], h)
        torch.testing.assert_close(quick.moments(), plain.moments(), rtol=1e-4, atol=0)
    quick, plain = both(likelihood, f, h)
    torch.testing.assert_close(quick.quantiles(LEVELS), plain.quantiles(LEVELS), rtol=1e-4, atol=0)


def test_torch_is_used_where_the_kernels_do_not_apply():
    likelihood, f, h = made("plain", 1, 4)
    off_grid = replace(likelihood, support=Support(1.0, 0.5, 0.0))
    cube_root = replace(likelihood, transform=Transform(power=1 / 3))
    for form, outputs in ((off_grid, f), (cube_root, f), (likelihood, f.clone().requires_grad_())):
        assert not isinstance(both(form, outputs, h)[0], Deferred)
    assert not isinstance(Predictor(None, likelihood, Units(), ()).deferred(f, h), Deferred)


@pytest.mark.parametrize("df", [2.001, 3.0, 11.0, 300.0, 1e7])
def test_the_tail_of_students_t(df):
    z = np.r_[0, np.logspace(-2, 5, 200)].astype(np.float32)
    ones, sums = np.ones_like(z), np.zeros((2, len(z)), np.float32)
    series = tails.student_series(np.array([df]))[0]
    tails.add_student((z, ones), (0 * z, ones, ones), np.float32(df), series, tuple(sums))
    exact = [stats.t.sf(z.astype(float), df), stats.t.pdf(z.astype(float), df)]
    np.testing.assert_allclose(sums, exact, rtol=2e-5, atol=1e-17)
