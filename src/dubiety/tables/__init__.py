"""Reading tables, and turning their columns into a network's inputs."""

from dubiety.tables.read import read_table

__all__ = ["read_table"]
