"""Make a neural network say how sure it is."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dubiety.errors import CollapseWarning, DubietyError, SamplingWarning

if TYPE_CHECKING:
    from dubiety import likelihoods, methods, metrics, plots, priors
    from dubiety.analysis.active_learning import suggest
    from dubiety.analysis.comparison import compare
    from dubiety.analysis.conformal import calibrate
    from dubiety.analysis.prior_draws import sample_prior
    from dubiety.estimators import BayesianClassifier, BayesianRegressor
    from dubiety.fitting import fit
    from dubiety.inference.posterior import Posterior
    from dubiety.loading import load
    from dubiety.model.predictive import Predictive
    from dubiety.tables import read_table

__version__ = "0.2.0"
__all__ = [
    "BayesianClassifier",
    "BayesianRegressor",
    "CollapseWarning",
    "DubietyError",
    "Posterior",
    "Predictive",
    "SamplingWarning",
    "calibrate",
    "compare",
    "fit",
    "likelihoods",
    "load",
    "methods",
    "metrics",
    "plots",
    "priors",
    "read_table",
    "sample_prior",
    "suggest",
]

# Names are imported on first use, so that the command can print its help without torch.
_HOMES = {
    "BayesianClassifier": "estimators",
    "BayesianRegressor": "estimators",
    "Posterior": "inference.posterior",
    "Predictive": "model.predictive",
    "calibrate": "analysis.conformal",
    "compare": "analysis.comparison",
    "fit": "fitting",
    "load": "loading",
    "read_table": "tables",
    "sample_prior": "analysis.prior_draws",
    "suggest": "analysis.active_learning",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"dubiety.{_HOMES[name]}"), name)
    if name in (*__all__, "sampling", "tables"):
        return import_module(f"dubiety.{name}")
    raise AttributeError(f"module 'dubiety' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
