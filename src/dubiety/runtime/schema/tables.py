"""Stored classes, and their migrations: tables."""

from dubiety.runtime.schema.nodes import Step, to

TAGS = {
    "table.encoder": "tables.encode:Encoder",
    "table.number": "tables.columns:Number",
    "table.category": "tables.columns:Category",
    "table.knotted": "tables.knots:Knotted",
    "table.cloud": "tables.novelty:Cloud",
    "table.fingerprint": "tables.novelty:Fingerprint",
}

FROM_VERSION_1: dict[str, Step] = {
    "Encoder": to("table.encoder"),
    "Number": to("table.number"),
    "Category": to("table.category"),
    "Knotted": to("table.knotted"),
    "Cloud": to("table.cloud"),
    "Fingerprint": to("table.fingerprint"),
}
