"""Make a neural network say how sure it is."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dubiety.errors import DubietyError

if TYPE_CHECKING:
    from dubiety import likelihoods, methods, metrics, plots, priors
    from dubiety.comparison import compare
    from dubiety.conformal import calibrate
    from dubiety.decisions import suggest
    from dubiety.estimators import BayesianClassifier, BayesianRegressor
    from dubiety.fitting import fit
    from dubiety.loading import load
    from dubiety.posteriors import Posterior
    from dubiety.predictive import Predictive
    from dubiety.prior_draws import sample_prior

__version__ = "0.1.0"
__all__ = [
    "BayesianClassifier",
    "BayesianRegressor",
    "DubietyError",
    "Posterior",
    "Predictive",
    "calibrate",
    "compare",
    "fit",
    "likelihoods",
    "load",
    "methods",
    "metrics",
    "plots",
    "priors",
    "sample_prior",
    "suggest",
]

# Names are imported on first use, so that the command can print its help without torch.
_HOMES = {
    "BayesianClassifier": "estimators",
    "BayesianRegressor": "estimators",
    "Posterior": "posteriors",
    "Predictive": "predictive",
    "calibrate": "conformal",
    "compare": "comparison",
    "fit": "fitting",
    "load": "loading",
    "sample_prior": "prior_draws",
    "suggest": "decisions",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'dubiety' has no attribute {name!r}")
    module = import_module(f"dubiety.{_HOMES.get(name, name)}")
    return getattr(module, name) if name in _HOMES else module


def __dir__() -> list[str]:
    return list(__all__)
