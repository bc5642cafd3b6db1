"""Stored classes, and their migrations: tables."""

from functools import partial
from typing import Any

from dubiety.runtime.schema.nodes import Node, Step, to

TAGS = {
    "table.encoder": "tables.encode:Encoder",
    "table.number": "tables.columns:Number",
    "table.category": "tables.columns:Category",
    "table.knotted": "tables.knots:Knotted",
    "table.constant": "tables.columns:Constant",
    "table.notation": "tables.notation:Notation",
    "table.tolerance": "tables.novelty:Tolerance",
    "table.cloud": "tables.novelty:Cloud",
    "table.fingerprint": "tables.novelty:Fingerprint",
}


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


FROM_VERSION_1: dict[str, Step] = {
    "Encoder": _encoder_1,
    "Number": partial(_number_1, "table.number"),
    "Category": to("table.category", folds=["blanks", "case", "zeros"]),
    "Knotted": partial(_number_1, "table.knotted"),
    "Cloud": to("table.cloud"),
    "Fingerprint": to("table.fingerprint"),
}
