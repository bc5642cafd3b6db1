"""What a model file may hold."""

from dubiety.runtime.schema import core, inference, laplace, network, tables, variational

_PARTS = (core, tables, network, inference, laplace, variational)
TAGS = {tag: home for part in _PARTS for tag, home in part.TAGS.items()}
MIGRATIONS = {1: {name: step for part in _PARTS for name, step in part.FROM_VERSION_1.items()}}
