"""Inference methods, as frozen options objects. Every option has a working default."""

from dubiety.methods.base import Method
from dubiety.methods.ensemble import Ensemble
from dubiety.methods.hmc import HMC
from dubiety.methods.laplace import Laplace
from dubiety.methods.mala import MALA
from dubiety.methods.map import MAP
from dubiety.methods.mclmc import MCLMC
from dubiety.methods.nngp import NNGP
from dubiety.methods.nuts import NUTS
from dubiety.methods.sghmc import SGHMC
from dubiety.methods.sgld import SGLD

__all__ = [
    "HMC",
    "MALA",
    "MAP",
    "MCLMC",
    "NNGP",
    "NUTS",
    "SGHMC",
    "SGLD",
    "Ensemble",
    "Laplace",
    "Method",
]
