"""The Gaussian process that a dense network becomes as its hidden layers widen."""
