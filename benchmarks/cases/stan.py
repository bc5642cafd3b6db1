"""NUTS and HMC against Stan's reference draws in posteriordb, in raw units and under its priors.

A difference is given in Monte Carlo standard errors, of both runs together.
"""

import numpy as np
import torch
from arviz_stats.base import array_stats
from torch.distributions import HalfCauchy, HalfNormal

import dubiety
from benchmarks import harness
from dubiety import likelihoods, priors

# Whether there is an intercept, the weights' prior, and the noise's.
POSTERIORS = {
    "kidiq-kidscore_momhsiq": (True, priors.Flat(), HalfCauchy(2.5)),
    "sblrc-blr": (False, priors.Normal(10), HalfNormal(10.0)),
}


def largest_gap(ours: np.ndarray, stans: np.ndarray) -> float:
    """Between the means of draws ``(chains, draws, parameters)``."""
    error = np.hypot(*(array_stats.mcse(draws, 0, 1) for draws in (ours, stans)))
    return float(np.abs((ours.mean((0, 1)) - stans.mean((0, 1))) / error).max())


def run(options: harness.Options) -> None:
    harness.header("posterior", "method", "gap in means", "in variances", "R-hat", "least ESS")
    for name, (intercept, prior, noise) in POSTERIORS.items():
        folder = options.data / "posteriordb"
        table = np.loadtxt(folder / f"{name}.csv", delimiter=",", skiprows=1)
        stans = np.load(folder / f"{name}.draws.npz")["draws"]
        torch.manual_seed(0)
        net = torch.nn.Linear(table.shape[1] - 1, 1, bias=intercept)
        data, likelihood = (table[:, :-1], table[:, -1]), likelihoods.Gaussian(noise_prior=noise)
        for method in options.methods or ("nuts", "hmc", "mala"):
            drawn = dubiety.fit(net, data, likelihood, prior=prior, method=method).to_arviz()
            parts = [
                drawn.posterior[k].values for k in ["bias"] * intercept + ["weight", "noise_scale"]
            ]
            ours = np.concatenate([p.reshape(*p.shape[:2], -1) for p in parts], 2, dtype=float)
            # ArviZ's own error of a standard deviation is too small for antithetic chains.
            squares = ((draws - draws.mean((0, 1))) ** 2 for draws in (ours, stans))
            gaps = (largest_gap(ours, stans), largest_gap(*squares))
            rhat, ess = array_stats.rhat(ours, 0, 1).max(), array_stats.ess(ours, 0, 1).min()
            harness.row([name, method, *gaps, f"{rhat:.3f}", round(ess)])
