import pytest
import torch
from scipy import integrate, stats
from support import LinearProblem, mlp, model_of
from torch import distributions, nn

from dubiety import priors
from dubiety.inference import starts, training
from dubiety.likelihoods import Gaussian, Heteroscedastic, Likelihood, StudentT

ROWS = 30
HALF_CAUCHY = distributions.HalfCauchy(torch.tensor(2.5).double())
CASES = {
    "gaussian": ("gaussian", 2, "real"),
    "fixed noise": (Gaussian(std=0.3), 2, "real"),
    "shared noise": (Gaussian(per_output=False), 2, "real"),
    "noise prior": (Gaussian(noise_prior=HALF_CAUCHY), 2, "real"),
    "heteroscedastic": ("heteroscedastic", 4, "real"),
    "rounded": (Heteroscedastic(), 4, "binary"),
    "student": ("student_t", 2, "real"),
    "student, fixed": (StudentT(df=4, scale=0.5), 2, "real"),
    "student, fixed scale": (StudentT(scale=0.5), 2, "real"),
    "student, varying": (StudentT(heteroscedastic=True), 4, "real"),
    "student, rounded": (StudentT(heteroscedastic=True), 4, "binary"),
    "categorical": ("categorical", 3, "class"),
    "bernoulli": ("bernoulli", 2, "binary"),
    "poisson": ("poisson", 2, "count"),
}


def case(name, prior="auto", dtype=torch.float64):
    likelihood, outputs, kind = CASES[name]
    y = {
        "real": torch.randn(ROWS, 2) * torch.tensor([1, 5]),
        "class": torch.randint(3, (ROWS,)),
        "binary": torch.randint(2, (ROWS, 2)),
        "count": torch.randint(6, (ROWS, 2)),
    }[kind]
    model = model_of(mlp(3, 5, outputs).to(dtype), torch.randn(ROWS, 3), y, likelihood, prior)
    states = starts.initial(model, 2, torch.Generator())
    return model, states + 0.3 * torch.randn_like(states)


@pytest.mark.parametrize("prior", ["auto", priors.Normal(0.7), priors.Flat()], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_gradient_is_the_slope_of_the_log_joint(name, prior):
    model, states = case(name, prior)
    for stage in (model, training.optimisable(model)):
        gradient = stage.gradient(states)
        for i, step in enumerate(1e-6 * torch.eye(states.shape[1], dtype=torch.float64)):
            slope = (stage.log_joint(states + step)[0] - stage.log_joint(states - step)[0]) / 2e-6
            torch.testing.assert_close(gradient[:, i], slope, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_closed_forms_equal_autograd_in_single_precision(name):
    model, states = case(name, dtype=torch.float32)
    arguments = (
        model.network.forward(states, model.data.x),
        model.data.y,
        states[:, model.network.size :],
    )
    value = model.likelihood.given(*arguments[::2]).log_prob(model.data.y).double().sum((1, 2))
    expected = (value, *Likelihood.gradient(model.likelihood, *arguments))
    torch.testing.assert_close(
        model.likelihood.value_and_gradient(*arguments), expected, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    ("name", "reference"),
    [
        ("fixed noise", lambda f, y: stats.norm.logpdf(y, f, 0.3)),
        ("student, fixed", lambda f, y: stats.t.logpdf(y, 4, f, 0.5)),
        ("poisson", lambda f, y: stats.poisson.logpmf(y, f.exp())),
        ("bernoulli", lambda f, y: stats.bernoulli.logpmf(y, f.sigmoid())),
        ("categorical", lambda f, y: f.log_softmax(1).gather(1, y.long())),
    ],
)
def test_densities_are_normalised(name, reference):
    model, states = case(name, priors.Flat())
    f = model.network.forward(states, model.data.x)[0]
    assert model.log_joint(states)[0][0] == pytest.approx(float(reference(f, model.data.y).sum()))


def test_log_joint_is_the_evidence_times_the_posterior():
    problem = LinearProblem()
    model = model_of(problem.net, problem.x, problem.y, problem.likelihood, problem.prior)
    states = torch.randn(3, 4, dtype=torch.float64)
    posterior = distributions.MultivariateNormal(problem.mean, problem.covariance)
    torch.testing.assert_close(
        model.log_joint(states)[0], problem.log_evidence + posterior.log_prob(states)
    )


def test_hierarchical_prior_integrates_its_gamma_hyperprior():
    model = model_of(nn.Linear(2, 3).double(), torch.randn(9, 2), torch.randn(9, 3))
    state = starts.initial(model, 1, torch.Generator())[:, :9]
    matrix, bias = state[0, :6].reshape(3, 2), state[0, 6:]
    shape = priors.Hierarchical().shape

    def marginal(group, variance):
        def joint(precision):
            hyperprior = stats.gamma.pdf(precision, shape, scale=1 / (shape * variance))
            return hyperprior * stats.norm.pdf(group, scale=precision**-0.5).prod()

        return torch.tensor(integrate.quad(joint, 0, float("inf"))[0]).log()

    expected = marginal(matrix[:, 0], 1 / 2) + marginal(matrix[:, 1], 1 / 2) + marginal(bias, 1)
    assert model.prior.log_prob(state).item() == pytest.approx(expected.item(), abs=1e-5)


def test_minibatches_average_to_the_whole():
    model, states = case("student, varying")
    value, gradient = model.log_joint(states)
    parts = [model.log_joint(states, batch) for batch in model.data.chunks(10)]
    torch.testing.assert_close(sum(part[0] for part in parts) / 3, value)
    torch.testing.assert_close(sum(part[1] for part in parts) / 3, gradient)


def test_chunks_add_up_to_the_whole(monkeypatch):
    model, states = case("student, varying")
    whole = model.log_joint(states)
    monkeypatch.setattr(model.network, "rows_at_once", lambda stack: 7)
    torch.testing.assert_close(model.log_joint(states), whole)


def test_noise_prior_is_in_the_users_units():
    y = 40 * torch.randn(ROWS, dtype=torch.float64)
    model = model_of(
        nn.Linear(1, 1).double(), torch.randn(ROWS, 1), y, Gaussian(noise_prior=HALF_CAUCHY)
    )
    h = torch.tensor([[-0.7]], dtype=torch.float64)
    std = model.predictor.given(torch.zeros(1, 1, 1), h).scale.flatten()
    torch.testing.assert_close(model.likelihood.log_prior(h), HALF_CAUCHY.log_prob(std) + std.log())
