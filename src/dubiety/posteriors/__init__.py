"""Posteriors, by representation and not by the method that made them."""

from dubiety.posteriors.base import Posterior
from dubiety.posteriors.chains import MarkovChains
from dubiety.posteriors.linearised import Linearised
from dubiety.posteriors.process import Process
from dubiety.posteriors.samples import Samples

__all__ = ["Linearised", "MarkovChains", "Posterior", "Process", "Samples"]
