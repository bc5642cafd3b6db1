"""Variational inference, dropout and probabilistic backpropagation."""
