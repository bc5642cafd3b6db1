"""Posteriors, by representation and not by the method that made them."""

from dubiety.posteriors.base import Posterior
from dubiety.posteriors.chains import MarkovChains
from dubiety.posteriors.dropout import ColumnDropout, NetworkDropout
from dubiety.posteriors.linearised import Linearised
from dubiety.posteriors.parametric import Parametric
from dubiety.posteriors.process import Process
from dubiety.posteriors.propagated import Propagated
from dubiety.posteriors.samples import Samples
from dubiety.posteriors.variational import Variational

__all__ = [
    "ColumnDropout",
    "Linearised",
    "MarkovChains",
    "NetworkDropout",
    "Parametric",
    "Posterior",
    "Process",
    "Propagated",
    "Samples",
    "Variational",
]
