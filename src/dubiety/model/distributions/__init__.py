"""Distributions of targets: given one draw of the weights, and mixed over draws."""
