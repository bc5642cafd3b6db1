"""Inference methods, as frozen options objects. Every option has a working default."""

from dubiety.methods.alpha import AlphaDivergence
from dubiety.methods.base import Method
from dubiety.methods.bbb import BayesByBackprop
from dubiety.methods.dropout import Dropout
from dubiety.methods.ensemble import Ensemble
from dubiety.methods.hmc import HMC
from dubiety.methods.laplace import Laplace
from dubiety.methods.mala import MALA
from dubiety.methods.map import MAP
from dubiety.methods.mclmc import MCLMC
from dubiety.methods.nngp import NNGP
from dubiety.methods.nuts import NUTS
from dubiety.methods.pbp import PBP
from dubiety.methods.sghmc import SGHMC
from dubiety.methods.sgld import SGLD
from dubiety.methods.vi import VI

__all__ = [
    "HMC",
    "MALA",
    "MAP",
    "MCLMC",
    "NNGP",
    "NUTS",
    "PBP",
    "SGHMC",
    "SGLD",
    "VI",
    "AlphaDivergence",
    "BayesByBackprop",
    "Dropout",
    "Ensemble",
    "Laplace",
    "Method",
]
