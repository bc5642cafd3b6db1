import math

import pandas as pd
import pytest
import torch
from support import BRIEF, mlp, sine
from torch import nn
from torch.func import functional_call
from torch.utils.data import DataLoader, TensorDataset

import dubiety
from dubiety import DubietyError, likelihoods, metrics, priors
from dubiety.methods import IVON, MAP, MCLMC, SGHMC, Laplace
from dubiety.sampling.rounds import Rounds


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(3, 2), nn.Linear(3, 1)

    def forward(self, kind, size):
        return self.head(torch.cat([self.table(kind), size], 1))


def brief(net, data, likelihood="gaussian", **options):
    return dubiety.fit(net, data, likelihood, **{"method": BRIEF, "effort": "quick"} | options)


def test_all_pairings_of_shapes_give_one_posterior():
    net, (x, y) = mlp(1, 5, 1), sine(30)
    nets = (net, nn.Sequential(net, nn.Flatten(0)))
    means = [brief(n, (x, t)).predict(x).mean.flatten() for n in nets for t in (y, y[:, None])]
    assert all(torch.equal(mean, means[0]) for mean in means)


def test_every_form_of_data_gives_one_posterior():
    net, (x, y) = mlp(1, 5, 1), sine(30)
    dataset = TensorDataset(x, y)
    forms = [
        (x, y),
        (x.numpy(), y.tolist()),
        dataset,
        DataLoader(dataset, batch_size=7, drop_last=True),
    ]
    means = [brief(net, form).predict(x).mean for form in forms]
    assert all(torch.equal(mean, means[0]) for mean in means)


def test_tuple_and_mapping_inputs():
    net, kind, size = TwoInputs(), torch.arange(60) % 3, torch.randn(60, 1)
    y = 2.0 * kind + size[:, 0] + 0.1 * torch.randn(60)
    named = {"size": size, "kind": kind}
    by_place = brief(net, ((kind, size), y)).predict((kind, size))
    by_name = brief(net, named | {"labels": y}).predict(named)
    assert torch.equal(by_place.mean, by_name.mean)
    assert metrics.rmse(by_name, y) < 0.2


def test_units_make_no_difference():
    net, (x, y) = mlp(1, 8, 1), sine(60)
    x, y = x.double(), y.double()
    plain = brief(net, (x, y)).predict(x)
    raw = brief(net, (500 * x - 3e4, 1000 * y + 1e6)).predict(500 * x - 3e4)
    torch.testing.assert_close((raw.mean, raw.std), (1000 * plain.mean + 1e6, 1000 * plain.std))
    torch.testing.assert_close(raw.log_prob(1000 * y + 1e6), plain.log_prob(y) - math.log(1000))


@pytest.mark.parametrize("parameters", ["all", "last_layer"])
@pytest.mark.parametrize("bias", [True, False])
def test_sampled_weights_work_in_the_users_module_on_raw_data(parameters, bias):
    net, (x, y) = mlp(1, 8, 2, bias=bias).double(), sine(60)
    x, y = 50 * x.double() + 200, 30 * y.double() - 7
    posterior = brief(net, (x, y), "heteroscedastic", parameters=parameters)
    weights = {name: drawn[2] for name, drawn in posterior.sample_weights(3).items()}
    outputs = functional_call(net, weights | posterior.point_estimates, x, strict=True)
    torch.testing.assert_close(outputs[:, 0], posterior.sample_functions(x, 3)[2])


def test_weights_outside_parameters_are_trained_unless_pretrained():
    net, (x, y) = mlp(1, 16, 16, 1), sine(200)
    assert metrics.rmse(brief(net, (x, y), parameters="last_layer").predict(x), y) < 0.12
    kept = brief(net, (x, y), parameters="4", pretrained=True).point_estimates
    torch.testing.assert_close(kept, dict(net[:4].state_dict()), rtol=0, atol=0)


def test_batch_norm_is_learned_for_each_chain_frozen_and_saved(tmp_path):
    def make():
        return nn.Sequential(
            nn.Linear(1, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 1)
        )

    net, (x, y) = make(), sine(100)
    posterior = brief(net, (x, y))
    assert metrics.rmse(posterior.predict(x), y) < 0.15
    assert not net[1].running_mean.any()
    assert not torch.equal(*posterior.predictor.network.reference.statistics["1.running_var"])
    posterior.save(tmp_path / "net.dub")
    alone = dubiety.load(tmp_path / "net.dub", make()).predict(x[:1]).mean
    torch.testing.assert_close(alone, posterior.predict(x).mean[:1])
    state = {
        k: v[1] for k, v in (posterior.sample_weights(2) | posterior.sample_buffers(2)).items()
    }
    outputs = functional_call(make().eval(), state, x)[:, 0]
    torch.testing.assert_close(outputs, posterior.sample_functions(x, 2)[1], atol=1e-4, rtol=0)
    frozen = brief(net, (x, y), method=MAP(epochs=5), pretrained=True).predict(x).mean
    torch.testing.assert_close(frozen, net.eval()(x)[:, 0])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_works_where_gradients_are_switched_off(mode):
    net, (x, y) = mlp(1, 5, 1, activation=nn.ELU), sine(30)
    expected = brief(net, (x, y), method=MAP(epochs=9)).predict(x).mean
    with mode():
        assert torch.equal(
            brief(net, (x + 0, y + 0), method=MAP(epochs=9)).predict(x).mean, expected
        )


def test_log_softmax_and_one_hot_targets_give_the_same_result():
    net, x, y = mlp(2, 3), torch.randn(40, 2), torch.arange(40) % 3
    cases = [(net, y), (nn.Sequential(net, nn.LogSoftmax(1)), y), (net, torch.eye(3)[y])]
    probs = [brief(n, (x, t), "categorical", method="map").predict(x).probs for n, t in cases]
    torch.testing.assert_close(probs[1:], [probs[0]] * 2, atol=1e-3, rtol=0)


def test_progress_goes_to_standard_error_only_when_wanted(capsys):
    brief(mlp(1, 1), sine(9))
    assert capsys.readouterr() == ("", "")
    brief(mlp(1, 1), sine(9), progress=True)
    out, err = capsys.readouterr()
    assert not out
    assert "100%" in err


X, Y = torch.zeros(6, 2), torch.arange(6.0)


def spoiled(tensor, place, value):
    tensor = tensor.clone()
    tensor[place] = value
    return tensor


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": (X, spoiled(Y, 4, math.nan))}, "y holds NaN .* row 4"),
        ({"data": (spoiled(X, (3, 1), math.inf), Y)}, "X holds infinity at row 3, column 1"),
        ({"data": (X[:0], Y[:0])}, "no rows"),
        ({"data": (X, Y[:5])}, "6 rows, but y has 5"),
        ({"data": (X, X)}, r"shape \(6, 2\) and the network's output \(6, 1\)"),
        ({"data": (X[:, :1], Y)}, r"cannot take X, shaped \(rows, 1\)"),
        ({"data": (X, list("abcdef"))}, "y must be a rectangular array of numbers"),
        ({"data": X}, r"must be \(X, y\)"),
        ({"model": len}, "must be a torch.nn.Module"),
        ({"model": nn.ReLU()}, "no parameters"),
        ({"model": nn.LazyLinear(1)}, "lazy"),
        ({"likelihood": "normal"}, "one of gaussian"),
        ({"likelihood": "heteroscedastic"}, "two outputs for each target"),
        ({"likelihood": "bernoulli"}, "0 or 1, but row 2 has 2"),
        ({"likelihood": "categorical"}, "'bernoulli' takes one"),
        ({"likelihood": "categorical", "model": mlp(2, 3)}, "0 to 2.* row 3 has 3"),
        ({"likelihood": "poisson", "data": (X, Y - 1)}, "row 0 has -1"),
        (
            {"likelihood": "categorical", "model": mlp(2, 6).append(nn.Softmax(1))},
            "ends in softmax",
        ),
        ({"likelihood": "bernoulli", "model": mlp(2, 1).append(nn.Sigmoid())}, "ends in sigmoid"),
        ({"method": "gibbs"}, "one of auto, "),
        ({"method": MCLMC(draws=10**9)}, "GiB"),
        ({"prior": "wide"}, "prior must be"),
        ({"parameters": ["head"]}, "matches 'head'. There are: 0.weight"),
        ({"seed": -1}, "seed"),
        ({"effort": "huge"}, "one of quick"),
    ],
)
def test_bad_input_is_refused_by_its_cause(changes, message):
    arguments = {"model": mlp(2, 1), "data": (X, Y), "likelihood": "gaussian"} | changes
    with pytest.raises(DubietyError, match=message) as refusal:
        dubiety.fit(**arguments)
    assert isinstance(refusal.value, ValueError | TypeError | MemoryError)


@pytest.mark.parametrize(
    "make",
    [
        lambda: likelihoods.StudentT(df=2),
        lambda: likelihoods.Gaussian(std=0),
        lambda: likelihoods.Gaussian(noise_prior=1.0),
        lambda: priors.Normal(std=math.nan),
        lambda: MCLMC(chains=0),
        lambda: MAP(epochs=2.5),
    ],
)
def test_bad_options_are_refused(make):
    with pytest.raises(DubietyError, match="must be"):
        make()


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.zeros(3, 3), r"X is shaped \(rows, 3\), but the fit had shaped \(rows, 2\)"),
        ((X, X), "a tuple of"),
        (spoiled(X, (0, 0), math.nan), "NaN"),
        (torch.full((1, 2), 1e300, dtype=torch.float64), "not finite"),
    ],
)
def test_bad_rows_are_refused_at_prediction(x, message):
    posterior = brief(mlp(2, 1), (torch.randn(6, 2), Y))
    with pytest.raises(DubietyError, match=message):
        posterior.predict(x)


class Wrapped(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.body, self.steps = mlp(1, 8, 8, activation=nn.ELU), steps
        self.first, self.second = nn.Linear(8, 1), nn.Linear(8, 3)

    def forward(self, x):
        return self.steps(self, x)


@pytest.mark.parametrize(
    ("steps", "likelihood"),
    [
        (lambda m, x: m.second(m.body(x))[:, 1], "gaussian"),
        (lambda m, x: m.first(m.body(x)).squeeze(), "gaussian"),
        (lambda m, x: m.first(m.body(x.div_(2))), "gaussian"),
        (
            lambda m, x: torch.cat([m.first(h := m.body(x)), m.second(h)[:, :1]], 1),
            "heteroscedastic",
        ),
    ],
    ids=["indexed", "squeezed", "in place", "two heads"],
)
def test_however_the_output_is_put_together_raw_targets_work(steps, likelihood):
    net, (x, y) = Wrapped(steps), sine(100)
    y, before = 100 * y + 500, x.clone()
    posterior = brief(net, (x, y), likelihood, effort="default")
    assert metrics.rmse(posterior.predict(x), y) < 20
    torch.testing.assert_close(posterior.predict(x[:1]).mean, posterior.predict(x).mean[:1])
    assert torch.equal(x, before)
    weights = {name: drawn[0] for name, drawn in posterior.sample_weights(1).items()}
    outputs = functional_call(net, weights, x.clone()).reshape(100, -1)[:, 0]
    torch.testing.assert_close(outputs, posterior.sample_functions(x, 1)[0])


@pytest.mark.parametrize(
    ("steps", "likelihood", "y", "message"),
    [
        (lambda m, x: m.first(m.body(x)).tanh(), "gaussian", 500.0, "Standardise y"),
        (lambda m, x: m.first(m.body(x)).sigmoid()[:, 0], "bernoulli", 1, "ends in sigmoid"),
        (lambda m, x: m.first(m.body(x).cumsum(0)), "gaussian", 1.0, "depends on the other rows"),
    ],
)
def test_networks_that_would_mislead_are_refused(steps, likelihood, y, message):
    with pytest.raises(DubietyError, match=message):
        brief(Wrapped(steps), (sine(9)[0], torch.full((9,), y)), likelihood)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("change", [torch.jit.script, nn.Module.bfloat16], ids=["script", "half"])
def test_scripted_and_half_precision_modules(change):
    x, y = sine(100)
    assert metrics.rmse(brief(change(mlp(1, 16, 1)), (x, y), effort="default").predict(x), y) < 0.3


def test_a_huge_offset_does_not_swallow_the_interval():
    x, y = sine(100)
    y = y.double() + 1.7e9
    assert 0.8 < metrics.coverage(brief(mlp(1, 8, 1), (x, y)).predict(x), y) < 1


def test_a_frames_columns_are_matched_by_name(tmp_path):
    frame = pd.DataFrame({"a": torch.randn(20), "b": torch.rand(20) > 0.5})
    brief(mlp(2, 1), (frame, frame["b"])).save(tmp_path / "net.dub")
    posterior = dubiety.load(tmp_path / "net.dub", mlp(2, 1))
    assert torch.equal(posterior.predict(frame[["b", "a"]]).mean, posterior.predict(frame).mean)
    with pytest.raises(DubietyError, match="lacks columns that the fit had: 'a'"):
        posterior.predict(frame[["b"]])


def test_large_counts():
    x = torch.randn(200, 1)
    y = torch.poisson((11 + 0.1 * x[:, 0]).exp())
    p = dubiety.fit(nn.Linear(1, 1), (x, y), "poisson").predict(torch.zeros(1, 1))
    assert (p.epistemic_std / p.mean).item() == pytest.approx(float(y.sum()) ** -0.5, rel=0.2)


@pytest.mark.parametrize(
    ("rows", "width", "pretrained", "expected"),
    [
        (100, 100, False, MCLMC),
        (100, 100, True, Laplace),
        (5000, 100, True, Laplace),
        (5000, 100, False, Rounds),
        (50_000, 200, False, SGHMC),
    ],
)
def test_auto_chooses_by_size(monkeypatch, rows, width, pretrained, expected):
    monkeypatch.setattr(expected, "fit", lambda self, model, run: MAP(epochs=1).fit(model, run))
    posterior = dubiety.fit(mlp(1, width, width, 1), sine(rows), "gaussian", pretrained=pretrained)
    assert posterior.notes["method"] == expected.name
    assert "why" in posterior.summary()


def test_a_large_trained_network_gets_its_adapter_or_its_last_layer():
    net, data = mlp(1, 4, 300, 300, 1), sine(300)

    def random(**options):
        return set(dubiety.fit(net, data, "gaussian", pretrained=True, **options).sample_weights(1))

    assert random() == {"6.weight", "6.bias"}
    assert random(parameters="0.bias") == {"0.bias"}
    net[1:].requires_grad_(False)
    assert random() == {"0.weight", "0.bias"}


def test_a_prediction_from_draws_has_the_slope_of_its_differences():
    posterior = brief(mlp(2, 5, 1).double(), (torch.randn(30, 2) * 7 + 3, 50 * torch.randn(30)))
    posterior = posterior.with_calibration(spread=0.5)

    def results(x):
        p = posterior.predict(x)
        return p.mean, p.std, posterior.sample_functions(x, 2)

    assert torch.autograd.gradcheck(results, torch.randn(2, 2).double().requires_grad_())


@pytest.mark.parametrize("pretrained", [True, False])
def test_a_file_leaves_out_only_the_weights_that_the_module_has(tmp_path, pretrained):
    net, (x, y) = mlp(1, 100, 100, 2, 1), sine(20)
    options = {"parameters": "last_layer", "pretrained": pretrained, "method": MAP(epochs=8)}
    posterior = dubiety.fit(net, (x, y), "gaussian", **options)
    posterior.save(path := tmp_path / "m.dub", frozen=False)
    assert (path.stat().st_size < 20_000) == pretrained
    assert torch.equal(dubiety.load(path, net).predict(x).mean, posterior.predict(x).mean)


def test_auto_trains_a_deep_network_by_ivon(monkeypatch):
    monkeypatch.setattr(IVON, "fit", lambda self, model, run: MAP(epochs=1).fit(model, run))
    net = nn.Sequential(
        nn.Conv1d(1, 64, 3), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 1)
    )
    posterior = dubiety.fit(net, (torch.randn(600, 1, 100), torch.randn(600)), "gaussian")
    assert posterior.notes["method"] == "ivon"
