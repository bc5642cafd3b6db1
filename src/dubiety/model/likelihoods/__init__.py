"""Likelihoods: how a network's outputs explain the targets."""

from collections.abc import Callable

from torch import Tensor
from torch.distributions import Distribution

from dubiety.errors import InputError
from dubiety.model.likelihoods.base import Likelihood
from dubiety.model.likelihoods.continuous import Continuous, Gaussian, Heteroscedastic, StudentT
from dubiety.model.likelihoods.counts import NegativeBinomial, Ordinal, Poisson
from dubiety.model.likelihoods.discrete import Bernoulli, Categorical
from dubiety.model.likelihoods.own import Custom

__all__ = [
    "Bernoulli",
    "Categorical",
    "Continuous",
    "Custom",
    "Gaussian",
    "Heteroscedastic",
    "Likelihood",
    "NegativeBinomial",
    "Ordinal",
    "Poisson",
    "StudentT",
]

LikelihoodLike = str | Likelihood | Callable[[Tensor], Distribution]

_NAMED = {
    cls.name: cls
    for cls in (
        Gaussian,
        Heteroscedastic,
        StudentT,
        Categorical,
        Bernoulli,
        Poisson,
        NegativeBinomial,
        Ordinal,
    )
}


def resolve(likelihood: LikelihoodLike) -> Likelihood:
    """The likelihood that a name stands for."""
    if isinstance(likelihood, Likelihood):
        return likelihood
    if isinstance(likelihood, str) and likelihood in _NAMED:
        return _NAMED[likelihood]()
    if callable(likelihood) and not isinstance(likelihood, type):
        return Custom(likelihood)
    raise InputError(
        f"likelihood must be one of {', '.join(_NAMED)}, an object from dubiety.likelihoods "
        f"or a function that gives a torch distribution, not {likelihood!r}."
    )
