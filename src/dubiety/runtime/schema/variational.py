"""Stored classes, and their migrations: variational."""

from dubiety.runtime.schema.nodes import Step, to

TAGS = {
    "method.vi": "variational.methods:VI",
    "method.bbb": "variational.methods:BayesByBackprop",
    "method.alpha": "variational.methods:AlphaDivergence",
    "method.ivon": "variational.ivon:IVON",
    "method.pbp": "variational.pbp:PBP",
    "method.dropout": "variational.dropout:Dropout",
    "posterior.variational": "variational.posterior:Variational",
    "variational.normal": "variational.normal:VariationalNormal",
    "posterior.propagated": "variational.pbp:Propagated",
    "posterior.column_dropout": "variational.concrete:ColumnDropout",
    "posterior.network_dropout": "variational.dropout:NetworkDropout",
}

_DRAWS = {"seed": 0, "stack_weights": 1 << 18}

FROM_VERSION_1: dict[str, Step] = {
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
