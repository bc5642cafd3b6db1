"""Priors over the weights."""

from dubiety.priors.base import Flat, Normal, Prior
from dubiety.priors.hierarchical import Hierarchical, resolve

__all__ = ["Flat", "Hierarchical", "Normal", "Prior", "resolve"]
