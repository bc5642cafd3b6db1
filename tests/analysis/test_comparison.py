import pandas as pd
import pytest
import torch
from support import LinearProblem, mlp, sine
from torch import nn
from torch.distributions import Normal

import dubiety
from dubiety import DubietyError, likelihoods, metrics, priors
from dubiety.analysis.comparison_table import Comparison, Entry
from dubiety.analysis.loo import leave_one_out
from dubiety.inference.samples import Samples
from dubiety.methods import MAP, NNGP, VI, Laplace

BRIEF = Laplace(epochs=200)


def exact_loo(problem):
    scores = []
    for a, y in zip(problem.design, problem.y, strict=True):
        covariance = (problem.precision - torch.outer(a, a) / 0.25).inverse()
        mean = covariance @ (problem.design.T @ problem.y - a * y) / 0.25
        scores.append(Normal(a @ mean, (a @ covariance @ a + 0.25).sqrt()).log_prob(y))
    return torch.stack(scores)


def test_leave_one_out_equals_refitting():
    problem = LinearProblem()
    posterior, expected = problem.fit(Laplace(epochs=5)), exact_loo(problem)
    found = leave_one_out(posterior.predict(problem.x), problem.y)
    torch.testing.assert_close(found.scores, expected)
    assert not found.doubtful.any()
    states = posterior._draw(4000, torch.Generator())[:, None]
    sampled = Samples(predictor=posterior.predictor, states=states).predict(problem.x)
    found = leave_one_out(sampled, problem.y)
    assert (found.scores - expected).abs().mean() < 0.01
    assert (sampled.log_prob(problem.y) - expected).mean() > 0.05


def test_rows_that_decide_the_fit_are_doubtful():
    problem = LinearProblem(4, 7)
    posterior = problem.fit(Laplace(epochs=5))
    assert leave_one_out(posterior.predict(problem.x), problem.y).doubtful.all()


def test_the_table_holds_each_candidates_own_figures():
    data, test = sine(80), sine(50, seed=1)
    networks = {"line": nn.Linear(1, 1), "curve": mlp(1, 6, 1)}
    result = dubiety.compare(networks, data, "gaussian", held_out=test, method=Laplace(epochs=600))
    assert list(result.table.index) == ["curve", "line"]
    assert result.best == "curve"
    assert not result.misspecified
    alone = dubiety.fit(networks["line"], data, "gaussian", method=Laplace(epochs=600))
    row = result.table.loc["line"]
    assert row["log_evidence"] == alone.log_evidence
    assert row["rmse"] == pytest.approx(metrics.rmse(alone.predict(test[0]), test[1]))
    assert row["loo"] == pytest.approx(row["log_likelihood"], abs=0.2)
    assert row["seconds"] > 0
    assert result.comparable == {"full laplace": ["line", "curve"]}


def test_methods_and_structures_are_kept_apart():
    methods = [BRIEF, Laplace(structure="diagonal", epochs=200), MAP(epochs=50), VI(epochs=50)]
    result = dubiety.compare(methods, sine(50), "gaussian", model=mlp(1, 3, 1), effort="quick")
    assert list(result.comparable.values()) == [["laplace #1"], ["laplace #2"], ["vi"]]
    missing = result.table[["log_evidence", "elbo", "loo"]].isna()
    assert missing.loc["map"].all()
    assert missing.loc["vi"].tolist() == [True, False, False]
    assert "on 10 rows" in str(result)


def test_evidences_are_grouped_by_what_was_run_and_not_by_how_it_was_named():
    methods = {"named": "vi", "object": VI(epochs=5), "exact": "nngp", "bound": NNGP(inducing=3)}
    result = dubiety.compare(methods, sine(30), "gaussian", model=mlp(1, 3, 1), effort="quick")
    assert list(result.comparable.values()) == [["named", "object"], ["exact"], ["bound"]]


def test_columns_are_matched_by_name():
    x = pd.DataFrame(torch.randn(60, 2).numpy(), columns=["a", "b"])
    y, swapped = 3 * x["a"] + 0.1 * torch.randn(60).numpy(), x[40:][["b", "a"]]

    def compare(held_out):
        data = (x[:40], y[:40])
        return dubiety.compare([nn.Linear(2, 1)], data, "gaussian", held_out=held_out, method=BRIEF)

    for held_out in ((swapped, y[40:]), 0.2):
        result = compare(held_out)
        assert result.table["rmse"].item() < 0.3
        assert metrics.rmse(result.posteriors["Linear"].predict(swapped), y[40:]) < 0.3
    with pytest.raises(DubietyError, match="lacks columns that the data has: 'a'"):
        compare((swapped.rename(columns={"a": "c"}), y[40:]))


def test_last_layers_of_different_networks_are_not_comparable():
    one, other = mlp(1, 3, 1), mlp(1, 3, 1)
    candidates = {"a": one, "b": {"model": one, "prior": priors.Normal()}, "c": other}
    options = {"parameters": "last_layer", "pretrained": True}
    result = dubiety.compare(candidates, sine(50), "gaussian", **options)
    assert list(result.comparable.values()) == [["a", "b"], ["c"]]


def test_classes_in_one_hot_rows():
    x = torch.randn(60, 3)
    y = nn.functional.one_hot(x.argmax(1))
    candidates = [priors.Normal(0.01), priors.Normal(3.0)]
    result = dubiety.compare(candidates, (x, y), "categorical", model=nn.Linear(3, 3), method=BRIEF)
    assert result.best == result.table["log_evidence"].idxmax() == "Normal(std=3.0)"
    assert result.table["loo"].idxmax() == result.best
    assert result.table["accuracy"].max() > 0.8


def test_densities_and_probabilities_are_ranked_by_crps():
    """A normal density at the zeros can be as high as it likes, and no probability is above 1."""
    torch.manual_seed(0)
    x = torch.randn(500, 1).clamp(max=2)
    y = torch.poisson((2 * x - 2).exp())
    candidates = [likelihoods.Gaussian(), likelihoods.Poisson()]
    result = dubiety.compare(candidates, (x, y), model=nn.Linear(1, 1), method=BRIEF)
    crps = result.table["crps"]
    assert (result.best, result.criterion) == ("poisson", "crps")
    assert result.table["behind"]["gaussian"] == pytest.approx(crps["gaussian"] - crps["poisson"])
    assert list(result.comparable.values()) == [["gaussian"], ["poisson"]]


def test_estimators_are_candidates_too():
    x, y = (part.numpy() for part in sine(120))
    models = {
        name: dubiety.BayesianRegressor("laplace", hidden, "quick", likelihood="gaussian")
        for name, hidden in (("line", ()), ("curve", 16))
    }
    result = dubiety.compare(models, (x[::2], y[::2]), held_out=(x[1::2], y[1::2]))
    assert result.best == "curve"
    assert not hasattr(models["line"], "fitted_")
    alone = models["line"].fit(x[::2], y[::2])
    row = result.table.loc["line"]
    assert row["log_evidence"] == alone.posterior_.log_evidence
    assert row["rmse"] == pytest.approx(metrics.rmse(alone.predict_dist(x[1::2]), y[1::2]))


def test_a_wrong_prior_is_reported():
    """Under a far too broad prior, the evidence charges more for a weight than it can earn."""
    x = torch.randn(1040, 2).double()
    y = x @ torch.tensor([1.0, 0.6]).double() + torch.randn(1040)
    short = nn.Sequential(nn.ConstantPad1d((0, -1), 0), nn.Linear(1, 1)).double()
    candidates = {"one input": short, "both": nn.Linear(2, 1).double()}
    options = {"held_out": (x[40:], y[40:]), "method": Laplace(epochs=20)}
    right, wrong = (
        dubiety.compare(candidates, (x[:40], y[:40]), likelihoods.Gaussian(1.0), prior=p, **options)
        for p in (priors.Normal(1.0), priors.Normal(1e9))
    )
    assert "misspecified" not in str(right)
    assert wrong.conflicts == [("one input", "both")]
    assert "may be misspecified" in str(wrong)


@pytest.mark.parametrize(("errors", "expected"), [(1.9, False), (2.1, True), (-5, False)])
def test_the_message_needs_two_paired_standard_errors(errors, expected):
    shared, noise = 100 * torch.randn(100), torch.tensor([1.0, -1.0]).repeat(50)

    def entry(evidence, held_out):
        posterior = Samples(states=torch.zeros(1), results={"log_evidence": evidence})
        return Entry(posterior, 0.0, held_out, {}, None, "same")

    better = shared + noise + errors * noise.std() / 10
    assert Comparison({"a": entry(1.0, shared), "b": entry(0.0, better)}).misspecified == expected


@pytest.mark.parametrize(
    ("candidates", "options", "message"),
    [
        ([], {}, "no candidates"),
        ("laplace", {}, "must be a list"),
        ([3], {}, "must be a network"),
        (["laplace"], {}, "no network"),
        (["laplce"], {"model": nn.Linear(1, 1)}, "method must be"),
        ([nn.Linear(1, 1)], {"priors": "auto"}, "'priors' is not"),
        ([nn.Linear(1, 1)], {"held_out": 1}, "between 0 and 1"),
        ([nn.Linear(1, 1)], {"held_out": 0.01}, "1 to score"),
        ({"wide": nn.Linear(2, 1)}, {}, "Candidate 'wide'.*cannot take X"),
        ([likelihoods.Gaussian(), likelihoods.Bernoulli()], {"model": nn.Linear(1, 1)}, "one kind"),
        ([dubiety.BayesianRegressor(), "laplace"], {}, "only with each other"),
    ],
)
def test_refusals(candidates, options, message):
    with pytest.raises(DubietyError, match=message):
        dubiety.compare(candidates, sine(20), "gaussian", **options)
