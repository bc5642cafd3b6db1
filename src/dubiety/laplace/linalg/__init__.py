"""Structured matrices: a curvature ``H``, and the covariance ``(H + diag(precision))^-1``."""
