"""All contact with the user's module."""

from dubiety.network.layout import Layout
from dubiety.network.network import Network
from dubiety.network.snapshot import Snapshot
from dubiety.network.weights import trains_only_adapter

__all__ = ["Layout", "Network", "Snapshot", "trains_only_adapter"]
