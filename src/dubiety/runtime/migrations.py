"""From each released format version to the next. They see stored objects as plain data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any


@dataclass(frozen=True)
class Node:
    """An object that has been read but not yet built."""

    tag: str
    fields: dict[str, Any]


# Takes a node's fields, whose own nodes are migrated already, and gives what stands in its place.
Step = Callable[[dict[str, Any]], Any]


def to(tag: str, **added: Any) -> Step:
    """The step that gives a node this `tag`, and the `added` fields."""
    return lambda fields: Node(tag, fields | added)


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


def _encoder_1(fields: dict[str, Any]) -> Node:
    """Its decimal mark and date order only settled what a later table left open."""
    spelling = fields["spelling"] | {"keep": [], "own": {}, "scales": False}
    tolerance = Node("table.tolerance", {"margin": 0.1, "unseen": 0})
    added = {"spelling": spelling, "constants": [], "tolerance": tolerance}
    return Node("table.encoder", fields | added)


def _number_1(tag: str, fields: dict[str, Any]) -> Node:
    """It fitted a missing code as a value, and read $950K as 950."""
    types = {"number": "number", "yes or no": "boolean", "date": "date", "time of day": "time"}
    periods = {"time of day": 1.0, "weekday": 7.0, "season": 365.2425}
    notation = {
        "type": types[fields["kind"]],
        "unit": fields["unit"],
        "convention": "",
        "largest": 0.0,
        "last_year": 2068,
        "magnitudes": None,
    }
    added = {
        "notation": Node("table.notation", notation),
        "reach": 3.0 if fields["wild"] else 8.0,
        "periods": [periods[cycle] for cycle in fields["cycles"]],
        "codes": [],
    }
    kept = fields.keys() - {"kind", "unit", "cycles", "code"}
    return Node(tag, {name: fields[name] for name in kept} | added)


def _posterior(fields: dict[str, Any]) -> Node:
    """Every kind of posterior gains a calibration, unless its own step has given it one."""
    none = Node("posterior.calibration", {"spread": 1.0, "temperature": 1.0, "noise": 1.0})
    inner = fields["posterior"]
    posterior = Node(inner.tag, {"calibration": none} | inner.fields)
    return Node("posterior", fields | {"posterior": posterior})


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


_DRAWS = {"seed": 0, "stack_weights": 1 << 18}


_FROM_VERSION_1: dict[str, Step] = {
    "SavedEstimator": _estimator,
    "Fitted": _fitted,
    "LogTarget": to("estimator.log_target", margin=(1.0, 3.0)),
    "Affine": to("units.affine"),
    "Units": to("units", projection=None),
    "Calibration": to("likelihood.noise_scales", swing=2.0),
    "Gaussian": _continuous("likelihood.gaussian"),
    "Heteroscedastic": _continuous("likelihood.heteroscedastic"),
    "StudentT": _continuous("likelihood.student_t"),
    "Categorical": lambda f: Node(
        "likelihood.categorical", {"axis": f["axis"], "classes": f["_classes"]}
    ),
    "Bernoulli": to("likelihood.bernoulli"),
    "Poisson": to("likelihood.poisson", limit=40.0),
    "Encoder": _encoder_1,
    "Number": partial(_number_1, "table.number"),
    "Category": to("table.category", folds=["blanks", "case", "zeros"]),
    "Knotted": partial(_number_1, "table.knotted"),
    "Cloud": to("table.cloud"),
    "Fingerprint": to("table.fingerprint"),
    # It did not record which parameters the fit had trained, so any may have been.
    "Snapshot": lambda fields: to("network", trained=list(fields["tensors"]), omitted={})(fields),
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
    "VI": to("method.vi"),
    "BayesByBackprop": to("method.bbb"),
    "AlphaDivergence": to("method.alpha"),
    "PBP": to("method.pbp", temperature=None),
    "Dropout": to("method.dropout", temperature=None),
    "Variational": to("posterior.variational", **_DRAWS),
    "VariationalNormal": to("variational.normal"),
    "Propagated": to("posterior.propagated", **_DRAWS),
    "ColumnDropout": to("posterior.column_dropout", **_DRAWS),
    "NetworkDropout": to("posterior.network_dropout", seed=0),
}
MIGRATIONS = {1: _FROM_VERSION_1}
