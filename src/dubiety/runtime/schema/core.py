"""Stored classes, and their migrations: core."""

from typing import Any

from dubiety.runtime.schema.nodes import Node, Step, to

TAGS = {
    "likelihood.own": "model.likelihoods.own:OwnLikelihood",
    "estimator": "estimators.base:SavedEstimator",
    "estimator.fitted": "estimators.base:Fitted",
    "estimator.log_target": "model.distributions.log_scale:LogTarget",
    "estimator.targets": "estimators.base:Targets",
    "likelihood.mixture": "model.likelihoods.mixture:Mixture",
    "likelihood.separate": "model.likelihoods.separate:Separate",
    "likelihood.support": "model.distributions.support:Support",
    "likelihood.transform": "model.distributions.transform:Transform",
    "prior.cauchy": "model.priors.heavy:Cauchy",
    "prior.flat": "model.priors.base:Flat",
    "prior.hierarchical": "model.priors.hierarchical:Hierarchical",
    "prior.normal": "model.priors.base:Normal",
    "prior.scale_mixture": "model.priors.scale_mixture:ScaleMixture",
    "prior.student_t": "model.priors.heavy:StudentT",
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
        if scales and (
            constant or not (tag == "likelihood.heteroscedastic" or fields.get("heteroscedastic"))
        ):
            scales.fields["swing"] = 0.0
        return Node(tag, fields | {"scales": scales})

    return step


def _fitted(fields: dict[str, Any]) -> Node:
    absent = dict.fromkeys(["names", "range", "classes", "dtype", "logs"])
    targets = Node("estimator.targets", absent | {"remarks": []} | fields.pop("target"))
    return Node("estimator.fitted", fields | {"targets": targets, "exposure": False})


def _estimator(fields: dict[str, Any]) -> Node:
    """A classifier's narrowing of its draws moves to the posterior."""
    spread = fields["fitted"].fields["targets"].fields.pop("spread", 1)
    if spread != 1:
        fields["posterior"].fields["posterior"].fields["calibration"].fields["spread"] = spread
    return Node("estimator", fields)


FROM_VERSION_1: dict[str, Step] = {
    "SavedEstimator": _estimator,
    "Fitted": _fitted,
    "LogTarget": to("estimator.log_target", margin=(1.0, 3.0)),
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
