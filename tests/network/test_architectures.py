"""Every method, on every kind of network."""

import copy

import pytest
import torch
from architectures import CASES, Net, tagger, tokens
from support import short, untouched
from torch import nn

import dubiety
from dubiety import DubietyError, metrics
from dubiety.fitting import METHODS
from dubiety.likelihoods import Categorical, Gaussian
from dubiety.methods import Laplace

GENERAL = [name for name in METHODS if name not in ("pbp", "nngp")]
# The quick tests give each network one method, in turn.
PAIRS = [
    pytest.param(case, name, marks=[] if i == j else pytest.mark.slow)
    for i, case in enumerate(CASES)
    for j, name in enumerate(GENERAL)
]


def fit(case, method, **options):
    options = {"method": short(method) if isinstance(method, str) else method} | options
    return dubiety.fit(case.net, (case.x, case.y), case.likelihood, effort="quick", **options)


@pytest.mark.parametrize(("kind", "name"), PAIRS)
def test_it_fits_predicts_and_reloads_an_unmodified_network(kind, name, tmp_path):
    case = CASES[kind](24)
    with untouched(case.net):
        posterior = fit(case, name)
        p = posterior.predict(case.x)
        posterior.save(tmp_path / "net.dub")
    doubt = p.mutual_information if p.is_classification else p.epistemic_std
    assert (doubt.shape, doubt.dtype) == (case.y.shape, torch.float32)
    assert name == "map" or doubt.max() > 0
    some = torch.tensor([7, 2, 3])
    again = dubiety.load(tmp_path / "net.dub", CASES[kind](2).net).predict(case.rows(some))
    expected = p.log_prob(case.y)[some]
    torch.testing.assert_close(again.log_prob(case.y[some]), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mclmc", "laplace", "vi", "ensemble"])
@pytest.mark.parametrize("kind", CASES)
def test_it_learns(kind, name):
    case = CASES[kind](400)
    train = case._replace(x=case.rows(slice(200)), y=case.y[:200])
    posterior = fit(train, short(name, epochs=200, warmup=80, members=2))
    scores = metrics.scores(posterior.predict(case.rows(slice(200, None))), case.y[200:])
    if case.likelihood == "categorical":
        assert scores["accuracy"] > 0.9
    else:
        assert scores["rmse"] < 0.4 * case.y.std()
        assert scores["coverage"] > 0.75


@pytest.mark.parametrize("name", ["laplace", "vi", "sghmc"])
def test_what_lies_under_padding_makes_no_difference(name):
    case = tagger(20)
    other = case._replace(x=case.x.where(case.y != -100, 3))
    first, second = (fit(c, name).predict(case.x).probs for c in (case, other))
    torch.testing.assert_close(first, second, rtol=0, atol=1e-3)


@pytest.mark.parametrize("axis", [1, -1])
def test_a_sequence_is_its_tokens_taken_as_rows(axis):
    layer, x, y = nn.Linear(2, 3).double(), torch.randn(12, 4, 2).double(), tokens(12, 4) % 3
    y[::2, 2:] = -100
    net, real = Net(lambda m, x: m.layer(x).movedim(-1, axis), layer=layer), y != -100
    options = {"method": Laplace(structure="full", narrow=False, draws=4000)}
    options |= {"pretrained": True, "prior": dubiety.priors.Normal(1)}
    whole = dubiety.fit(net, (x, y), "categorical", **options)
    flat = dubiety.fit(layer, (x[real], y[real]), "categorical", **options)
    assert whole.log_evidence == pytest.approx(flat.log_evidence)
    p, expected = whole.predict(x), flat.predict(x[real])
    torch.testing.assert_close(p.probs[real], expected.probs, rtol=0, atol=5e-3)
    assert metrics.brier_score(p, y) == pytest.approx(metrics.brier_score(expected, y[real]), 1e-2)


@pytest.mark.parametrize("name", ["laplace", "vi", "mclmc"])
def test_longer_sequences_can_be_predicted(name):
    posterior, x = fit(tagger(20), name), tokens(3, 9)
    drawn = posterior.sample_functions(x, 4)
    torch.testing.assert_close(drawn[:, :, :5], posterior.sample_functions(x[:, :5], 4))
    assert posterior.predict(x).probs.shape == (3, 9, 6)


def test_other_image_sizes_need_one_noise_level():
    case, x = CASES["denoiser"](20), torch.randn(2, 1, 6, 6)
    shared = fit(case._replace(likelihood=Gaussian(per_output=False)), "laplace")
    assert shared.predict(x).std.shape == x.shape
    with pytest.raises(DubietyError, match="per_output=False"):
        fit(case, "map").predict(x)


def test_an_ambiguous_class_axis_is_refused():
    case = tagger(9)._replace(x=tokens(9, 6), y=tokens(9, 6))
    assert fit(case, "map").predictor.likelihood.axis == -1  # a linear layer shows which
    hidden = case._replace(net=case.net.append(nn.Tanh()))
    with pytest.raises(DubietyError, match="either end"):
        fit(hidden, "map")
    assert (
        fit(hidden._replace(likelihood=Categorical(axis=1)), "map").predictor.likelihood.axis == 1
    )


@pytest.mark.parametrize("name", ["laplace", "mclmc", "vi"])
def test_a_large_half_precision_network_keeps_float32_statistics(name, monkeypatch):
    monkeypatch.setattr(dubiety.runtime.budget, "CACHE_BYTES", 60)  # only its last layer is small
    case = CASES["half"](100)
    wide = case._replace(net=copy.deepcopy(case.net).float())
    found, expected = (fit(c, name, pretrained=True, parameters="last_layer") for c in (case, wide))
    assert found.point_estimates["0.weight"].dtype == torch.bfloat16
    assert found.sample_weights(2)["2.weight"].dtype == torch.float32
    torch.testing.assert_close(
        *(p.predict(case.x).std for p in (found, expected)), rtol=0.1, atol=0
    )


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile])
def test_wrappers_are_looked_through(wrap):
    case = CASES["shared"](20)
    means = [fit(c, "map").predict(case.x).mean for c in (case, case._replace(net=wrap(case.net)))]
    assert torch.equal(*means)


def test_an_exception_in_the_network_leaves_everything_as_it_was():
    case, calls = CASES["convolution"](20), iter(range(10**6))

    def fail(*_):
        if next(calls) == 40:
            raise KeyboardInterrupt

    case.net[2].register_forward_hook(fail)
    with untouched(case.net), pytest.raises(KeyboardInterrupt):
        fit(case, "ensemble")


def test_padding_does_not_enter_kronecker_factors():
    net, x, y = nn.Linear(3, 4), torch.randn(20, 2, 3), tokens(20, 2) % 4
    longer = torch.cat([x, torch.zeros(20, 30, 3)], 1), nn.functional.pad(y, (0, 30), value=-100)
    options = {"method": Laplace(structure="kronecker", probes=999), "pretrained": True}
    plain, padded = (dubiety.fit(net, data, "categorical", **options) for data in ((x, y), longer))
    assert padded.log_evidence == pytest.approx(plain.log_evidence, rel=1e-4)


def test_a_frozen_batch_norm_keeps_its_statistics():
    case = CASES["convolution"](30)
    case.net[:2].requires_grad_(False)
    assert fit(case, "map").sample_buffers(1) == {}
