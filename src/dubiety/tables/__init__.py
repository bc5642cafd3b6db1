"""Reading tables, and turning their columns into a network's inputs."""

from dubiety.tables.read import read_table
from dubiety.tables.table import TableWarning, as_table

__all__ = ["TableWarning", "as_table", "read_table"]
