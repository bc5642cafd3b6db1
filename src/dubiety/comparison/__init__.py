"""Model comparison: several candidates, fitted to the same data and scored side by side."""

from dubiety.comparison.contest import compare
from dubiety.comparison.table import Comparison, Entry

__all__ = ["Comparison", "Entry", "compare"]
