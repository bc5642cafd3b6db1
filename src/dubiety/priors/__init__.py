"""Priors over the weights."""

from dubiety.priors.base import Flat, Normal, Prior
from dubiety.priors.heavy import Cauchy, StudentT
from dubiety.priors.hierarchical import Hierarchical, resolve

__all__ = ["Cauchy", "Flat", "Hierarchical", "Normal", "Prior", "StudentT", "resolve"]
