"""Likelihoods: how a network's outputs explain the targets."""

from dubiety.model.likelihoods import (
    Bernoulli,
    Categorical,
    Continuous,
    Custom,
    Gaussian,
    Heteroscedastic,
    Likelihood,
    NegativeBinomial,
    Ordinal,
    Poisson,
    StudentT,
)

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
