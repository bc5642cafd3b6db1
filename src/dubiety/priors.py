"""Priors over the weights."""

from dubiety.model.priors import Cauchy, Flat, Hierarchical, Normal, Prior, ScaleMixture, StudentT

__all__ = ["Cauchy", "Flat", "Hierarchical", "Normal", "Prior", "ScaleMixture", "StudentT"]
