"""The shape of a numeric target."""

from dubiety.estimators.shape.choice import SIMPLEST, choose, describe

__all__ = ["SIMPLEST", "choose", "describe"]
