"""Mixtures of each kind, with random outputs."""

import torch

from dubiety.model.distributions.support import Support
from dubiety.model.distributions.transform import Transform
from dubiety.model.likelihoods.mixture import Mixture

KINDS = {
    "plain": (Transform(centre=3, scale=2), Support()),
    "amounts": (Transform(0, 0.01, 0.25, 3000, 12, 3), Support(low=0, atoms=(0.0,))),
    "counts": (Transform(0, 0.5, 0, 200, 0.8, 0.7), Support(1.0, 0.0, 0.0)),
    "wide counts": (Transform(0, 0.5, 0, 9000, 4.5, 0.7), Support(1.0, 0.0, 0.0, atoms=(0.0,))),
    "signed": (Transform(0, 2, 0.5, 3, 0.5, 1.5), Support()),
    "ratings": (Transform(centre=3.5), Support(0.5, 1.0, 1.0, 5.0)),
    "capped": (Transform(centre=95, scale=10), Support(high=100, atoms=(80.0, 100.0))),
    "shares": (Transform(-1e-6, 1 + 2e-6, None), Support(low=0, high=1)),
}


def made(kind, count, rows, draws=3):
    transform, support = KINDS[kind]
    logits = (0.3, 0.0, -1.0)[:count] + (-0.5,) * len(support.atoms)
    likelihood = Mixture(transform, support, (0, 1, -2)[:count], (-0.7, -1.5, -1)[:count], logits)
    f = 0.3 * torch.randn(draws, rows, likelihood.width, dtype=torch.float64)
    return likelihood, f, 0.3 * torch.randn(draws, count + 1, dtype=torch.float64) - 0.2
