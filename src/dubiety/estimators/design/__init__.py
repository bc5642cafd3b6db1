"""How a table is presented to a dense network. Each further input is measured to earn its place."""

from dubiety.estimators.design.inputs import Design, Style, Table

__all__ = ["Design", "Style", "Table"]
