"""The Laplace approximation and the evidence."""
