"""Priors over the weights."""

from dubiety.priors.base import Flat, Normal, Prior
from dubiety.priors.heavy import Cauchy, StudentT
from dubiety.priors.hierarchical import Hierarchical, resolve
from dubiety.priors.mixture import ScaleMixture

__all__ = [
    "Cauchy",
    "Flat",
    "Hierarchical",
    "Normal",
    "Prior",
    "ScaleMixture",
    "StudentT",
    "resolve",
]
