"""Draws of the weights from a prior."""

import numpy as np
import torch
from torch import Tensor

from dubiety.errors import InputError
from dubiety.model.priors.base import Density, NormalDensity
from dubiety.model.priors.heavy import StudentDensity
from dubiety.model.priors.hierarchical import GroupDensity
from dubiety.model.priors.scale_mixture import MixtureDensity
from dubiety.runtime import randomness


def draw(density: Density, n: int, like: Tensor, generator: torch.Generator) -> Tensor:
    """Weights ``(n, D)``, for a vector `like` ``(D,)``. Each prior is a mixture of normals."""
    seed = randomness.next_seed(generator)
    rng, noise = np.random.default_rng(seed), randomness.normal(like, generator, n)

    def stretch(shape: float, size: int) -> Tensor:
        """Inverse roots of Gamma precisions with a mean of 1."""
        return torch.as_tensor(rng.gamma(shape, 1 / shape, (n, size))).rsqrt().to(like)

    match density:
        case NormalDensity() if density.precision.all():
            return noise * density.precision.rsqrt()
        case StudentDensity():
            return noise * density.scale * stretch(density.df / 2, len(like))
        case GroupDensity():
            scales = density.variance.sqrt() * stretch(density.shape, len(density.variance))
            return noise * scales[:, density.group]
        case MixtureDensity():
            for slot in density.layout:
                pi, wide, narrow = density.parts[slot.name]
                scales = torch.as_tensor(rng.choice([wide, narrow], (n, slot.size), p=[pi, 1 - pi]))
                noise[:, slot.span] *= scales.to(like)
            return noise
    raise InputError("Only the proper priors of dubiety.priors can be drawn from; Flat is not one.")
