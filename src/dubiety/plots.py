"""Pictures of predictions. Each draws on `ax`, or on new axes, and returns them."""

from dubiety.analysis.plots import (
    BLUE,
    GREY,
    ORANGE,
    band,
    calibration,
    effect,
    predicted_against_actual,
    relevance,
    traces,
    uncertainty_split,
)

__all__ = [
    "BLUE",
    "GREY",
    "ORANGE",
    "band",
    "calibration",
    "effect",
    "predicted_against_actual",
    "relevance",
    "traces",
    "uncertainty_split",
]
