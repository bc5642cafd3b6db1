"""Stored classes, and their migrations: core."""

from dubiety.runtime.schema.nodes import Step, to

TAGS = {
    "estimator": "estimators.base:SavedEstimator",
    "estimator.fitted": "estimators.base:Fitted",
    "estimator.log_target": "estimators.target_transform:LogTarget",
    "units.affine": "model.standardisation:Affine",
    "units": "model.standardisation:Units",
    "likelihood.noise_scales": "model.likelihoods.continuous:Calibration",
    "likelihood.gaussian": "model.likelihoods.continuous:Gaussian",
    "likelihood.heteroscedastic": "model.likelihoods.continuous:Heteroscedastic",
    "likelihood.student_t": "model.likelihoods.continuous:StudentT",
    "likelihood.categorical": "model.likelihoods.discrete:Categorical",
    "likelihood.bernoulli": "model.likelihoods.discrete:Bernoulli",
    "likelihood.poisson": "model.likelihoods.discrete:Poisson",
}

FROM_VERSION_1: dict[str, Step] = {
    "SavedEstimator": to("estimator"),
    "Fitted": to("estimator.fitted"),
    "LogTarget": to("estimator.log_target"),
    "Affine": to("units.affine"),
    "Units": to("units"),
    "Calibration": to("likelihood.noise_scales"),
    "Gaussian": to("likelihood.gaussian"),
    "Heteroscedastic": to("likelihood.heteroscedastic"),
    "StudentT": to("likelihood.student_t"),
    "Categorical": to("likelihood.categorical"),
    "Bernoulli": to("likelihood.bernoulli"),
    "Poisson": to("likelihood.poisson"),
}
