"""Stored classes, and their migrations: core."""

from typing import Any

from dubiety.runtime.schema.nodes import Node, Step, to

TAGS = {
    "likelihood.own": "model.likelihoods.own:OwnLikelihood",
    "estimator": "estimators.base:SavedEstimator",
    "estimator.fitted": "estimators.base:Fitted",
    "estimator.log_target": "estimators.target_transform:LogTarget",
    "units.affine": "model.standardisation:Affine",
    "units": "model.standardisation:Units",
    "likelihood.noise_scales": "model.likelihoods.continuous:NoiseScales",
    "likelihood.gaussian": "model.likelihoods.continuous:Gaussian",
    "likelihood.heteroscedastic": "model.likelihoods.continuous:Heteroscedastic",
    "likelihood.student_t": "model.likelihoods.continuous:StudentT",
    "likelihood.categorical": "model.likelihoods.discrete:Categorical",
    "likelihood.bernoulli": "model.likelihoods.discrete:Bernoulli",
    "likelihood.poisson": "model.likelihoods.counts:Poisson",
    "likelihood.negative_binomial": "model.likelihoods.counts:NegativeBinomial",
    "likelihood.ordinal": "model.likelihoods.counts:Ordinal",
}


def _continuous(tag: str) -> Step:
    def step(fields: dict[str, Any]) -> Node:
        scales, constant = fields.pop("_calibration"), fields.pop("_level")
        if constant or not (tag == "likelihood.heteroscedastic" or fields.get("heteroscedastic")):
            scales.fields["swing"] = 0.0
        return Node(tag, fields | {"scales": scales})

    return step


FROM_VERSION_1: dict[str, Step] = {
    "SavedEstimator": to("estimator"),
    "Fitted": to("estimator.fitted"),
    "LogTarget": to("estimator.log_target"),
    "Affine": to("units.affine"),
    "Units": to("units"),
    "Calibration": to("likelihood.noise_scales", swing=2.0),
    "Gaussian": _continuous("likelihood.gaussian"),
    "Heteroscedastic": _continuous("likelihood.heteroscedastic"),
    "StudentT": _continuous("likelihood.student_t"),
    "Categorical": lambda f: Node(
        "likelihood.categorical", {"axis": f["axis"], "classes": f["_classes"]}
    ),
    "Bernoulli": to("likelihood.bernoulli"),
    "Poisson": to("likelihood.poisson", limit=40.0),
}
