"""Options that several commands share. Each group is the signature of a function."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer


def _option(panel: str, help: str, **settings: Any) -> Any:
    return typer.Option(help=help, rich_help_panel=panel, **settings)


_READ, _FIT = "Reading the file (needed only where it is ambiguous)", "Fitting"


def reading(
    missing: Annotated[
        list[str] | None, _option(_READ, "A code for a missing value, such as -200; repeatable.")
    ] = None,
    keep: Annotated[
        list[str] | None, _option(_READ, "A value that only looks like such a code; repeatable.")
    ] = None,
    decimal: Annotated[str | None, _option(_READ, "The decimal mark: . or ,")] = None,
    dates: Annotated[str | None, _option(_READ, "The order in dates: dmy, mdy or ymd.")] = None,
    percent: Annotated[
        str | None, _option(_READ, "A bare 0.5 among percentages: fraction (50%) or points (0.5%).")
    ] = None,
    header: Annotated[int | None, _option(_READ, "The header's line number; 0 for none.")] = None,
    separator: Annotated[str | None, _option(_READ, "One character, tab or space.")] = None,
    encoding: Annotated[str | None, _option(_READ, "Such as utf-8 or cp1252.")] = None,
    sheet: Annotated[str | None, _option(_READ, "A workbook's sheet.")] = None,
) -> None:
    """The fields of `Reader`."""


def labelling(
    target: Annotated[
        str | None, typer.Option(help="The column to predict: its name, or its number from 1.")
    ] = None,
    ignore: Annotated[list[str] | None, _option(_FIT, "A column to leave out; repeatable.")] = None,
    category: Annotated[
        list[str] | None, _option(_FIT, "A column whose numbers are labels; repeatable.")
    ] = None,
    number: Annotated[
        list[str] | None, _option(_FIT, "A column of quantities, named like an id; repeatable.")
    ] = None,
    task: Annotated[str, _option(_FIT, "auto, regression or classification.")] = "auto",
    effort: Annotated[str, _option(_FIT, "quick, default or thorough.")] = "default",
    seed: Annotated[int, _option(_FIT, "The same seed gives the same result.")] = 0,
) -> None:
    """What to learn from a table, and how hard to try."""


def inference(
    method: Annotated[str, _option(_FIT, "An inference method's name.")] = "auto",
    hidden: Annotated[
        str | None, _option(_FIT, "Layer widths, such as 30,30,30; none; or evidence, to choose.")
    ] = None,
) -> None:
    """One method, on one network."""


def running(
    device: Annotated[str, typer.Option(help="Where the network runs, such as cuda.")] = "cpu",
) -> None:
    """The hardware."""


def scripting(
    json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """The form of the output."""


def with_options(*groups: Callable[..., None]) -> Callable[[Any], Any]:
    """Give a command, through its ``**shared``, the options of `groups`."""

    def extend(command: Any) -> Any:
        parameters = [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for function in (command, *groups)
            for parameter in inspect.signature(function).parameters.values()
            if parameter.kind != parameter.VAR_KEYWORD
        ]
        command.__signature__ = inspect.Signature(parameters)
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        return command

    return extend


def of(group: Callable[..., None], shared: dict[str, Any]) -> dict[str, Any]:
    """The options of `group` that have a value."""
    names = inspect.signature(group).parameters
    return {name: shared[name] for name in names if shared.get(name) is not None}
