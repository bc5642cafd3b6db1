"""The probability model: likelihoods, priors, the log joint and the predictive distribution."""
