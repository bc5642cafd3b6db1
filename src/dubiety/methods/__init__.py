"""Inference methods, as frozen options objects. Every option has a working default."""

from dubiety.methods.base import Method
from dubiety.methods.map import MAP
from dubiety.methods.mclmc import MCLMC

__all__ = ["MAP", "MCLMC", "Method"]
