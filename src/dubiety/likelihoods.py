"""Likelihoods: how a network's outputs explain the targets."""

from dubiety.model.likelihoods import (
    Bernoulli,
    Categorical,
    Continuous,
    Gaussian,
    Heteroscedastic,
    Likelihood,
    Poisson,
    StudentT,
)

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
