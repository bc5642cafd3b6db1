import pytest
import torch
from support import mlp, short, sine

import dubiety
from dubiety import likelihoods
from dubiety.data import Data
from dubiety.inference import calibration
from dubiety.inference.calibration import Unseen


def test_a_known_temperature_is_found():
    logits = 2 * torch.randn(8000, 4)
    rows = Data(logits, torch.multinomial(logits.softmax(1), 1).float())
    unseen = Unseen(3 * logits[None], torch.zeros(1, 0), rows)
    found = calibration.validated(likelihoods.Categorical(), [unseen])
    assert (found.spread, found.temperature, found.noise) == pytest.approx((1, 3, 1), rel=0.05)


def test_a_known_spread_and_noise_are_told_apart():
    doubt = 2 * torch.rand(3000, 1) ** 2
    y = doubt * torch.randn(3000, 1) + 0.5 * torch.randn(3000, 1)
    normal = torch.special.ndtri((torch.arange(100) + 0.5) / 100)[:, None, None]
    likelihood = likelihoods.Gaussian().bind(y / y.std(), torch.ones(1))
    unseen = Unseen(0.4 * doubt * normal, torch.zeros(100, 1), Data(y, y))
    found = calibration.validated(likelihood, [unseen])
    assert (found.spread, found.noise) == pytest.approx((2.5, 0.5), rel=0.08)


def test_a_harmful_spread_never_loses_to_the_mean_alone():
    logits, likelihood = 3 * torch.randn(200, 3), likelihoods.Categorical()
    rows = Data(logits, logits.argmax(1, keepdim=True).float())
    noise = 5 * torch.randn(8, 200, 3)
    unseen = [Unseen(logits + torch.cat([noise, -noise]), torch.zeros(16, 0), rows)]
    point = [unseen[0].collapsed()]
    scaled = calibration.score(likelihood, point, calibration.measure(likelihood, point))
    found = calibration.validated(likelihood, unseen)
    assert calibration.score(likelihood, unseen, found) >= scaled - 1e-3


def test_predictions_draws_and_files_share_a_calibration(tmp_path):
    net, (x, y) = mlp(1, 4, 1), sine(40)
    raw = dubiety.fit(net, (x, y), "gaussian", method=short("mclmc")).with_calibration()
    raw.with_calibration(spread=3, noise=0.5).save(tmp_path / "m.dub")
    posterior = dubiety.load(tmp_path / "m.dub", net)
    before, after = raw.predict(x), posterior.predict(x)
    torch.testing.assert_close(after.epistemic_std, 3 * before.epistemic_std)
    torch.testing.assert_close(after.aleatoric_std, before.aleatoric_std / 2)
    drawn = posterior.sample_functions(x, 12)
    torch.testing.assert_close(drawn.std(0, correction=0), after.epistemic_std)
    torch.testing.assert_close(posterior.sample_functions(x, 1), drawn[:1])
    assert "spread times 3.00, noise times 0.50, as asked" in posterior.summary()
