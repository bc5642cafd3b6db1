"""Inference methods, as frozen options objects. Every option has a working default."""

from dubiety.ensembles.ensemble import Ensemble
from dubiety.ensembles.map import MAP
from dubiety.inference.method import Method
from dubiety.laplace.method import Laplace
from dubiety.processes.method import NNGP
from dubiety.sampling.full_batch import HMC, MALA, NUTS
from dubiety.sampling.mclmc import MCLMC
from dubiety.sampling.minibatch import SGHMC, SGLD
from dubiety.variational.dropout import Dropout
from dubiety.variational.ivon import IVON
from dubiety.variational.methods import VI, AlphaDivergence, BayesByBackprop
from dubiety.variational.pbp import PBP

__all__ = [
    "HMC",
    "IVON",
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
