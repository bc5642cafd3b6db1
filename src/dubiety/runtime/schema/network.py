"""Stored classes, and their migrations: network."""

from dubiety.runtime.schema.nodes import Step, to

TAGS = {
    "network": "network.snapshot:Snapshot",
}

FROM_VERSION_1: dict[str, Step] = {
    # It did not record which parameters the fit had trained, so any may have been.
    "Snapshot": lambda fields: to("network", trained=list(fields["tensors"]), omitted={})(fields),
}
