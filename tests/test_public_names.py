"""Every name that a released manual documents resolves after a bare `import dubiety`."""

import subprocess
import sys

import pytest

DOCUMENTED = {
    "": "fit load compare calibrate suggest sample_prior BayesianRegressor BayesianClassifier "
    "Posterior Predictive DubietyError",
    "methods.": "Method MCLMC MAP Laplace VI BayesByBackprop AlphaDivergence PBP Dropout HMC NUTS "
    "MALA SGLD SGLD.welling_teh SGHMC Ensemble NNGP",
    "likelihoods.": "Likelihood Continuous Gaussian Heteroscedastic StudentT Categorical Bernoulli "
    "Poisson",
    "priors.": "Prior Hierarchical Normal Flat ScaleMixture StudentT Cauchy",
    "metrics.": "log_likelihood rmse crps coverage width accuracy brier_score calibration_error "
    "scores",
    "plots.": "band predicted_against_actual calibration uncertainty_split relevance effect traces "
    "BLUE GREY ORANGE",
    "tables.": "read_table",
    "sampling.diagnostics.": "SamplingWarning",
    "errors.": "RankError",
}
# One name's imports could supply the next one, so each module is tried in a new copy of the
# package. Only its dependencies stay imported, which saves seconds for each.
PROGRAM = """
import importlib, operator, sys

for names in sys.argv[1:]:
    for module in [name for name in sys.modules if name.partition(".")[0] == "dubiety"]:
        del sys.modules[module]
    dubiety = importlib.import_module("dubiety")
    print(len([operator.attrgetter(name)(dubiety) for name in names.split()]))
"""


def python(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_documented_names_resolve():
    groups = [[home + name for name in names.split()] for home, names in DOCUMENTED.items()]
    printed = python("-c", PROGRAM, *map(" ".join, groups))
    assert printed.split() == [str(len(group)) for group in groups]


@pytest.mark.parametrize(
    "start", [["-m", "dubiety"], ["-c", "from dubiety.cli import main; main()"]]
)
def test_the_entry_points_start(start):
    assert "predict" in python(*start, "--help")
