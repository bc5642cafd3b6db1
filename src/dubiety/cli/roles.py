"""Options that describe the target and the rows. Each group is the signature of a function."""

from typing import Annotated, Any

import typer


def _column(help: str) -> Any:
    return typer.Option(help=help, metavar="COLUMN", rich_help_panel="The target and the rows")


def modelling(
    likelihood: Annotated[
        str | None,
        typer.Option(
            help="Such as gaussian, negative_binomial or ordinal. By default it is learned.",
            rich_help_panel="The target and the rows",
        ),
    ] = None,
    weight: Annotated[str | None, _column("Each row's relative weight.")] = None,
    exposure: Annotated[str | None, _column("What the target's mean is proportional to.")] = None,
    censored: Annotated[
        str | None, _column("True where the real value is at least the one given.")
    ] = None,
) -> None:
    """How the target comes about, and how much each row counts."""


def splitting(
    group: Annotated[str | None, _column("Hold out whole groups, such as patients.")] = None,
    time: Annotated[str | None, _column("Score later rows, after fitting earlier ones.")] = None,
) -> None:
    """Which rows are held out together."""
