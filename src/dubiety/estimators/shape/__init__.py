"""The shape of a numeric target."""

from dubiety.estimators.shape.choice import SIMPLEST, choose, describe, without_idle_bounds

__all__ = ["SIMPLEST", "choose", "describe", "without_idle_bounds"]
