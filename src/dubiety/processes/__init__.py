"""The Gaussian process that an infinitely wide network becomes."""
