"""Priors over the weights."""

from dubiety.model.priors.base import Flat, Normal, Prior
from dubiety.model.priors.heavy import Cauchy, StudentT
from dubiety.model.priors.hierarchical import Hierarchical, resolve
from dubiety.model.priors.scale_mixture import ScaleMixture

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
