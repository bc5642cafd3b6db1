"""Stored classes, and their migrations: laplace."""

from typing import Any

from dubiety.runtime.schema.nodes import Node, Step, to

TAGS = {
    "method.laplace": "laplace.method:Laplace",
    "posterior.linearised": "laplace.posterior:Linearised",
    "laplace.block": "network.jacobians.layers:WeightBlock",
    "laplace.block_gaussian": "laplace.gaussian:BlockGaussian",
    "laplace.joint_gaussian": "laplace.gaussian:JointGaussian",
    "laplace.dense": "laplace.linalg.dense:DenseCovariance",
    "laplace.woodbury": "laplace.linalg.dense:WoodburyCovariance",
    "laplace.kronecker": "laplace.linalg.kronecker:KroneckerCovariance",
    "method.nngp": "processes.method:NNGP",
    "posterior.process": "processes.posterior:Process",
    "process.conditioned": "processes.regression:Conditioned",
    "process.variances": "processes.kernel:LayerVariances",
}


def _calibration(spread: float = 1.0, temperature: float = 1.0) -> dict[str, Node]:
    factors = {"spread": spread, "temperature": temperature, "noise": 1.0}
    return {"calibration": Node("posterior.calibration", factors)}


def _linearised(fields: dict[str, Any]) -> Node:
    added = {"by_layer": False, "widths": [], "smoothing": 0.1, "few_outputs": 32}
    calibration = _calibration(spread=fields.pop("narrowed"))
    draws = {"hidden_draws": (128, 8, 512 << 20)}
    return Node("posterior.linearised", fields | added | draws | calibration)


def _process(fields: dict[str, Any]) -> Node:
    calibration = _calibration(temperature=1 / fields.pop("sharpness"))
    return Node("posterior.process", fields | calibration | {"hyperparameters": None})


FROM_VERSION_1: dict[str, Step] = {
    "Laplace": to("method.laplace"),
    "Linearised": _linearised,
    "WeightBlock": to("laplace.block", units_first=False),
    "BlockGaussian": to("laplace.block_gaussian"),
    "JointGaussian": to("laplace.joint_gaussian"),
    "DenseCovariance": to("laplace.dense"),
    "WoodburyCovariance": to("laplace.woodbury"),
    "KroneckerCovariance": to("laplace.kronecker"),
    "NNGP": to("method.nngp"),
    "Process": _process,
    "Conditioned": to("process.conditioned"),
    "LayerVariances": to("process.variances"),
}
