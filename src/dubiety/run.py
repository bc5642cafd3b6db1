"""What a method is given besides its model."""

from dataclasses import dataclass

import torch

from dubiety.progress import Progress


@dataclass(frozen=True)
class Run:
    """The circumstances of one fit."""

    generator: torch.Generator
    progress: Progress
    effort: float = 1.0  # multiplies the length that a method would choose for itself
