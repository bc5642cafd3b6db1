"""Stored classes, and their migrations: inference."""

from typing import Any

from dubiety.runtime.schema.nodes import Node, Step, to

TAGS = {
    "posterior": "inference.posterior:SavedPosterior",
    "posterior.calibration": "inference.calibration:Calibration",
    "posterior.samples": "inference.samples:Samples",
    "posterior.chains": "sampling.chains:MarkovChains",
    "sampling.diagnostics": "sampling.diagnostics:Diagnostics",
    "method.map": "ensembles.map:MAP",
    "method.ensemble": "ensembles.ensemble:Ensemble",
    "method.mclmc": "sampling.mclmc:MCLMC",
    "method.hmc": "sampling.full_batch:HMC",
    "method.nuts": "sampling.full_batch:NUTS",
    "method.mala": "sampling.full_batch:MALA",
    "method.sgld": "sampling.minibatch:SGLD",
    "method.sghmc": "sampling.minibatch:SGHMC",
}


def _posterior(fields: dict[str, Any]) -> Node:
    """Every kind of posterior gains a calibration, unless its own step has given it one."""
    none = Node("posterior.calibration", {"spread": 1.0, "temperature": 1.0, "noise": 1.0})
    inner = fields["posterior"]
    posterior = Node(inner.tag, {"calibration": none} | inner.fields)
    return Node("posterior", fields | {"posterior": posterior})


FROM_VERSION_1: dict[str, Step] = {
    "SavedPosterior": _posterior,
    "Samples": to("posterior.samples"),
    "MarkovChains": to("posterior.chains"),
    "Diagnostics": to("sampling.diagnostics"),
    "MAP": to("method.map"),
    "Ensemble": to("method.ensemble"),
    "MCLMC": to("method.mclmc", calibrate=True),
    "HMC": to("method.hmc"),
    "NUTS": to("method.nuts"),
    "MALA": to("method.mala"),
    "SGLD": to("method.sgld", calibrate=True),
    "SGHMC": to("method.sghmc", calibrate=True),
}
