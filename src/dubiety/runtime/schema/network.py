"""Stored classes, and their migrations: network."""

from dubiety.runtime.schema.nodes import Step, to

TAGS = {
    "network": "network.snapshot:Snapshot",
}

FROM_VERSION_1: dict[str, Step] = {
    "Snapshot": to("network"),
}
