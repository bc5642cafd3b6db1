"""The Gauss-Newton curvature of a model, the Gaussian that it implies, and the evidence."""
