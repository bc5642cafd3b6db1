"""Likelihoods: how a network's outputs explain the targets."""

from dubiety.errors import InputError
from dubiety.model.likelihoods.base import Likelihood
from dubiety.model.likelihoods.continuous import Continuous, Gaussian, Heteroscedastic, StudentT
from dubiety.model.likelihoods.discrete import Bernoulli, Categorical, Poisson

__all__ = [
    "Bernoulli",
    "Categorical",
    "Continuous",
    "Gaussian",
    "Heteroscedastic",
    "Likelihood",
    "Poisson",
    "StudentT",
]

_NAMED = {
    cls.name: cls for cls in (Gaussian, Heteroscedastic, StudentT, Categorical, Bernoulli, Poisson)
}


def resolve(likelihood: str | Likelihood) -> Likelihood:
    """The likelihood that a name stands for."""
    if isinstance(likelihood, Likelihood):
        return likelihood
    if isinstance(likelihood, str) and likelihood in _NAMED:
        return _NAMED[likelihood]()
    raise InputError(
        f"likelihood must be one of {', '.join(_NAMED)} or an object from dubiety.likelihoods, "
        f"not {likelihood!r}."
    )
