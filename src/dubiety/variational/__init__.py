"""Variational inference: families, objectives and learned priors, for one training loop."""
