import copy
import math

import pytest
import torch
from scipy import optimize
from support import LinearProblem, mlp, sine
from torch import nn
from torch.distributions import LogNormal, MultivariateNormal, Normal

import dubiety
from dubiety import DubietyError, likelihoods, metrics, priors
from dubiety.errors import BudgetError
from dubiety.methods import Laplace

EXACT = ["full", "kronecker"]
STRUCTURES = [*EXACT, "diagonal"]


def trained(net, x, y, loss, steps=150):
    adam = torch.optim.Adam(net.parameters(), 0.03)
    for _ in range(steps):
        adam.zero_grad()
        loss(net(x).squeeze(1), y).backward()
        adam.step()
    return net


@pytest.mark.parametrize("structure", EXACT)
@pytest.mark.parametrize(("rows", "inputs"), [(40, 3), (4, 7)], ids=["tall", "wide"])
def test_linear_regression_equals_the_closed_form(structure, rows, inputs):
    problem = LinearProblem(rows, inputs)
    posterior = problem.fit(Laplace(structure=structure, epochs=20))
    assert ("function space" in posterior.summary()) == (structure == "full" and rows < inputs)
    assert posterior.log_evidence == pytest.approx(problem.log_evidence, abs=1e-6)
    fit = Normal(problem.design @ problem.mean, 0.5).log_prob(problem.y).sum()
    volume = (4 * problem.precision).logdet() + problem.mean.square().sum() / 4
    assert posterior.data_fit == pytest.approx(float(fit), abs=1e-5)
    assert posterior.log_occam_factor == pytest.approx(-float(volume) / 2, abs=1e-5)
    gamma = inputs + 1 - problem.covariance.trace() / 4
    assert posterior.effective_parameters == pytest.approx(float(gamma))
    x = torch.randn(9, inputs).double()
    design, p = torch.cat([x, torch.ones(9, 1)], 1), posterior.predict(x)
    joint = design @ problem.covariance @ design.T
    torch.testing.assert_close(p.mean, design @ problem.mean)
    torch.testing.assert_close(p.std**2, joint.diag() + 0.25)
    torch.testing.assert_close(posterior.covariance(x), joint)
    white = problem.whitened(posterior, 20_000)
    assert white.mean(0).abs().max() < 0.03
    assert (white.T.cov() - torch.eye(inputs + 1)).abs().max() < 0.04
    assert (posterior.sample_functions(x, 1500).T.cov() - joint).norm() < 0.1 * joint.norm()


@pytest.mark.parametrize("structure", EXACT)
def test_scales_and_noise_maximise_the_exact_evidence(structure):
    """With ARD, in raw units. The search is over two weights' scales, the bias's and the noise."""
    x = torch.randn(60, 2).double()
    y = 300 + 50 * (2 * x[:, 0] - 0.5 * x[:, 1] + 0.4 * torch.randn(60))
    design = torch.cat([(x - x.mean(0)) / x.std(0, correction=0), torch.ones(60, 1)], 1)
    unit = y.std(correction=0)

    def evidence(logs):
        *stds, noise = torch.as_tensor(logs).exp() * unit
        scaled = design * torch.stack(stds)
        covariance = scaled @ scaled.T + noise**2 * torch.eye(60)
        return float(MultivariateNormal(y.mean().expand(60), covariance).log_prob(y))

    method = Laplace(structure=structure, epochs=40)
    posterior = dubiety.fit(nn.Linear(2, 1).double(), (x, y), "gaussian", method=method)
    noise = posterior.predict(x).aleatoric_std[:1] / unit
    found = torch.cat(
        [posterior.prior_std["weight"], posterior.prior_std["bias"][None], noise]
    ).log()
    assert posterior.log_evidence == pytest.approx(evidence(found), abs=1e-4)
    bias = (float(found[2]),) * 2  # centred targets would send its scale to zero
    bounds = [(-9, 9), (-9, 9), bias, (-9, 9)]
    best = optimize.minimize(lambda logs: -evidence(logs), found.numpy(), bounds=bounds)
    assert -best.fun - posterior.log_evidence < 0.01
    torch.testing.assert_close(found, torch.tensor(best.x), atol=0.05, rtol=0)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_trained_network_is_kept_and_its_hyperparameters_are_a_maximum(structure):
    x, y = sine(150)
    net = trained(mlp(1, 8, 1), x, y, nn.MSELoss())

    def fit(likelihood, prior):
        method = Laplace(structure=structure)
        return dubiety.fit(net, (x, y), likelihood, method=method, prior=prior, pretrained=True)

    posterior = fit("gaussian", "auto")
    p = posterior.predict(x)
    torch.testing.assert_close(p.mean, net(x)[:, 0].detach())
    noise, rss = float(p.aleatoric_std[0]), float((p.mean - y).square().sum())
    assert noise**2 == pytest.approx(rss / (150 - posterior.effective_parameters), rel=0.02)
    assert fit(likelihoods.Gaussian(std=noise), "auto").log_evidence == pytest.approx(
        posterior.log_evidence, abs=0.05
    )
    for factor in (0.8, 1.25):
        rival = fit(likelihoods.Gaussian(std=factor * noise), "auto")
        assert rival.log_evidence < posterior.log_evidence - 1
    for std in (0.3, 1, 3):
        assert fit("gaussian", priors.Normal(std)).log_evidence < posterior.log_evidence


def test_a_noise_prior_is_heeded():
    x, y = sine(30)
    likelihood = likelihoods.Gaussian(noise_prior=LogNormal(math.log(2), 0.01))
    posterior = dubiety.fit(mlp(1, 4, 1), (x, y), likelihood, method="laplace", pretrained=True)
    assert float(posterior.predict(x).aleatoric_std[0]) == pytest.approx(2, rel=0.01)


def test_several_targets_are_scored_and_drawn_jointly():
    net, x = mlp(1, 2, 3).double(), torch.randn(5, 1).double()
    net[2].requires_grad_(False)
    y, noise = net(x).detach(), likelihoods.Gaussian(std=0.1)
    posterior = dubiety.fit(
        net, (x, y), noise, method="laplace", prior=priors.Normal(), pretrained=True
    )
    p = posterior.predict(x[:1] + 2)
    covariance = posterior.covariance(x[:1] + 2)[0, :, 0] + 0.01 * torch.eye(3).double()
    torch.testing.assert_close(
        p.log_prob(y[:1]), MultivariateNormal(p.mean, covariance).log_prob(y[:1])
    )
    assert (p.sample(20_000)[:, 0].T.cov() - covariance).norm() < 0.03 * covariance.norm()


def noisy(name, f):
    """Targets for the outputs `f`, and their distribution."""
    truth = {
        "heteroscedastic": torch.distributions.Normal(f, 0.3 * (f / 2).exp()),
        "student_t": torch.distributions.StudentT(3.0, f, 0.2),
        "bernoulli": torch.distributions.Bernoulli(logits=2 * f),
        "poisson": torch.distributions.Poisson(f.exp()),
        "categorical": torch.distributions.Categorical(logits=torch.stack([f, -f, 0 * f], 1)),
    }[name]
    return truth.sample(), truth


@pytest.mark.parametrize("structure", [pytest.param("full", marks=pytest.mark.slow), "kronecker"])
@pytest.mark.parametrize(
    ("name", "outputs"),
    [
        ("heteroscedastic", 2),
        ("student_t", 1),
        ("bernoulli", 1),
        ("poisson", 1),
        ("categorical", 3),
    ],
)
def test_every_likelihood_comes_close_to_the_truth(name, outputs, structure):
    x = 6 * torch.rand(2400, 1) - 3
    y, truth = noisy(name, 2 * x[:, 0].sin())
    method = Laplace(structure=structure)
    posterior = dubiety.fit(
        mlp(1, 8, outputs), (x[:400], y[:400]), name, method=method, effort="quick"
    )
    p = posterior.predict(x[400:])
    assert metrics.log_likelihood(p, y[400:]) > truth.log_prob(y)[400:].mean() - 0.06
    if name in ("heteroscedastic", "student_t"):
        assert 0.86 < metrics.coverage(p, y[400:]) < 0.94


def test_a_confident_classifier_is_not_made_doubtful():
    x = torch.randn(1300, 10)
    y = x[:, :3].argmax(1)
    net = trained(mlp(10, 40, 3, activation=nn.ReLU), x[:300], y[:300], nn.CrossEntropyLoss())
    scores = []
    for narrow in (False, True):
        method = Laplace(structure="kronecker", narrow=narrow)
        posterior = dubiety.fit(
            net, (x[:300], y[:300]), "categorical", method=method, pretrained=True
        )
        scores.append(metrics.log_likelihood(posterior.predict(x[300:]), y[300:]))
    assert scores[1] > scores[0] + 0.2
    assert scores[1] > -nn.functional.cross_entropy(net(x[300:]), y[300:]) - 0.05


def test_ard_switches_off_noise_columns():
    x = torch.randn(200, 5)
    y = (1.5 * x[:, 1]).sin() + 0.5 * x[:, 3] + 0.1 * torch.randn(200)
    posterior = dubiety.fit(mlp(5, 8, 1), (x, y), "gaussian", method="laplace", effort="quick")
    assert posterior.relevance[[0, 2, 4]].max() < 0.05 < 0.3 < posterior.relevance[[1, 3]].min()
    stds = posterior.prior_std["0.weight"]
    assert stds[[0, 2, 4]].max() < 0.05 * stds[1]
    assert "input relevance" in posterior.summary()


@pytest.mark.parametrize("parameters", ["last_layer", "0.*", "2.bias", ["0.weight", "2.weight"]])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_subset_of_parameters(parameters, structure, tmp_path):
    net, (x, y) = mlp(1, 4, 1), sine(30)
    options = {"method": Laplace(structure=structure), "pretrained": True}
    posterior = dubiety.fit(net, (x, y), "gaussian", parameters=parameters, **options)
    frozen = copy.deepcopy(net)
    for name in posterior.point_estimates:
        frozen.get_parameter(name).requires_grad_(False)
    assert 0 < len(posterior.point_estimates) < 4
    posterior.save(tmp_path / "net.dub")
    loaded = dubiety.load(tmp_path / "net.dub", mlp(1, 4, 1))
    for other in (loaded, dubiety.fit(frozen, (x, y), "gaussian", **options)):
        torch.testing.assert_close(other.predict(x).std, posterior.predict(x).std)
        assert other.log_evidence == pytest.approx(posterior.log_evidence)


def test_collinear_raw_columns_in_float32():
    x = torch.randn(500, 1) * torch.tensor([1.0, 2.0, 0.0]) + 1000
    net = nn.Linear(3, 1)
    y = net(x).detach() + 1e-2 * torch.randn(500, 1)
    options = {"prior": priors.Normal(), "pretrained": True}
    for structure in EXACT:
        posterior = dubiety.fit(
            net, (x, y), "gaussian", method=Laplace(structure=structure), **options
        )
        p = posterior.predict(x)
        assert (p.epistemic_std < 0.3 * p.aleatoric_std).all()
        assert float(p.aleatoric_std[0]) == pytest.approx(1e-2, rel=0.1)


def test_auto_takes_the_richest_structure_that_fits():
    def structure(rows, width):
        data, net = (torch.randn(rows, 60), torch.randn(rows)), mlp(60, width, 1)
        return dubiety.fit(net, data, "gaussian", method="laplace", pretrained=True).notes[
            "curvature"
        ]

    assert structure(200, 1).startswith("full")
    assert "function space" in structure(10, 200)
    assert structure(2000, 200).startswith("kronecker")


def test_a_full_covariance_that_cannot_fit_is_refused():
    data, method = (torch.randn(50, 128), torch.arange(50)), Laplace(structure="full")
    with pytest.raises(BudgetError, match=r"399,900 weights.*kronecker"):
        dubiety.fit(nn.Linear(128, 3100), data, "categorical", method=method, pretrained=True)


def test_a_flat_prior_gives_least_squares_or_is_refused():
    problem = LinearProblem()
    problem.prior = priors.Flat()
    posterior = problem.fit(Laplace(epochs=5))
    hat = problem.design @ problem.design.pinverse()
    torch.testing.assert_close(posterior.predict(problem.x).mean, hat @ problem.y)
    torch.testing.assert_close(posterior.covariance(problem.x), 0.25 * hat)
    assert not hasattr(posterior, "log_evidence")
    problem.x, problem.y = problem.x[:2], problem.y[:2]
    with pytest.raises(DubietyError, match="only 2 of the 4 weights"):
        problem.fit(Laplace(epochs=5))


@pytest.mark.parametrize("options", [{"structure": "kron"}, {"probes": 0}, {"draws": 1}], ids=str)
def test_bad_options_are_refused(options):
    with pytest.raises(DubietyError, match=next(iter(options))):
        Laplace(**options)


def test_a_prior_that_is_not_normal_is_refused():
    with pytest.raises(DubietyError, match="normal prior"):
        dubiety.fit(mlp(1, 2, 1), sine(9), "gaussian", method="laplace", prior=priors.Cauchy())


def test_a_deep_network_on_few_rows_does_not_collapse():
    x = torch.randn(550, 5)
    y = x[:, 0].sin() + 0.5 * x[:, 1] + 0.3 * torch.randn(550)

    def scores(likelihood, targets):
        net, data = mlp(5, 30, 30, 30, 1, activation=nn.ReLU), (x[:50], targets[:50])
        posterior = dubiety.fit(net, data, likelihood, method="laplace", effort="quick")
        return metrics.scores(posterior.predict(x[50:]), targets[50:])

    numbers = scores("gaussian", y)
    assert numbers["rmse"] < 0.7 * y.std()
    assert numbers["coverage"] > 0.8
    assert scores("bernoulli", y > 0)["accuracy"] > 0.7


@pytest.mark.parametrize("at_once", [1, 2])
def test_the_covariance_does_not_depend_on_how_it_is_cut_up(at_once, monkeypatch):
    x, y = torch.randn(20, 2), torch.arange(20) % 3
    posterior = dubiety.fit(mlp(2, 3, 3), (x, y), "categorical", method="laplace", pretrained=True)
    expected = posterior.covariance(x[:4])
    monkeypatch.setattr("dubiety.laplace.posterior.rows_at_once", lambda *_: at_once)
    torch.testing.assert_close(posterior.covariance(x[:4]), expected)
