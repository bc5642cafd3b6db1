"""Markov chain Monte Carlo."""

from dubiety.sampling import diagnostics

__all__ = ["diagnostics"]
