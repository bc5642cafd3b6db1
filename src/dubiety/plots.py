"""Pictures of predictions. Each draws on `ax`, or on new axes, and returns them."""

from dubiety.analysis.plots import (
    BLUE,
    GREY,
    ORANGE,
    band,
    calibration,
    effect,
    precision_recall,
    predicted_against_actual,
    relevance,
    roc,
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
    "precision_recall",
    "predicted_against_actual",
    "relevance",
    "roc",
    "traces",
    "uncertainty_split",
]
