"""The `dubiety` command: its arguments. The work, and torch, are imported only when needed."""

import atexit
import gc
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from dubiety.cli.options import inference, labelling, reading, running, scripting, with_options
from dubiety.cli.roles import modelling, splitting
from dubiety.errors import DubietyError

app = typer.Typer(
    help="Predictions with honest error bars, from a table.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Table = Annotated[Path, typer.Argument(help="Delimited text, a workbook, JSON or Parquet.")]
Model = Annotated[Path, typer.Argument(help="A file from `dubiety fit`.")]
Subject = Annotated[
    list[Path],
    typer.Argument(
        metavar="[MODEL] TABLE", help="A model and a table with targets, or a table and --target."
    ),
]
Level = Annotated[float, typer.Option(help="The probability within the interval.")]
Folds = Annotated[
    int | None,
    typer.Option(help="1 holds out a fifth once. By default 5, or 1 for a large table."),
]
Test = Annotated[Path | None, typer.Option(help="A second table to score on, in place of folds.")]
Rows = Annotated[
    Path | None,
    typer.Option("--output", "-o", help="A .csv, .tsv, .json, .jsonl or .parquet file to write."),
]
Page = Annotated[Path, typer.Option("--output", "-o", help="The HTML file to write.")]


@app.command()
def demo(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The HTML report to write.")
    ] = None,
) -> None:
    """Fit, predict and report on a table that scikit-learn bundles."""
    from dubiety.cli import demonstration

    demonstration.run(output)


@app.command()
@with_options(labelling, modelling, inference, reading, running, scripting)
def fit(
    table: Table,
    output: Annotated[Path, typer.Option("--output", "-o", help="The model file to write.")],
    checkpoint: Annotated[
        Path | None, typer.Option(help="A file to keep progress in, and to resume from.")
    ] = None,
    **shared: Any,
) -> None:
    """Learn to predict one column of a table from the others."""
    from dubiety.cli import learning

    learning.fit(table, output, checkpoint, shared)


@app.command()
@with_options(reading, running, scripting)
def predict(
    model: Model,
    table: Table,
    level: Level = 0.9,
    above: Annotated[
        list[float] | None,
        typer.Option("--above", "--threshold", help="Add the probability of exceeding this."),
    ] = None,
    below: Annotated[
        list[float] | None, typer.Option(help="Add the probability of not exceeding this.")
    ] = None,
    calibrate: Annotated[
        Path | None,
        typer.Option(help="Held-out rows with targets, on which to guarantee the level."),
    ] = None,
    output: Rows = None,
    **shared: Any,
) -> None:
    """Add predictions and their error bars to a table, as CSV on standard output by default."""
    from dubiety.cli import predicting

    wanted = predicting.Wanted(level, above or [], below or [])
    predicting.predict(model, table, wanted, calibrate, output, shared)


@app.command()
@with_options(labelling, modelling, splitting, inference, reading, running, scripting)
def evaluate(
    files: Subject, folds: Folds = None, test: Test = None, level: Level = 0.9, **shared: Any
) -> None:
    """Score predictions of rows that the model has not seen, beside simple baselines."""
    from dubiety.cli import learning

    learning.evaluate(files, folds, test, level, shared)


@app.command()
@with_options(labelling, modelling, splitting, inference, reading, running, scripting)
def report(
    files: Subject,
    output: Page = Path("report.html"),
    folds: Folds = None,
    test: Test = None,
    level: Level = 0.9,
    **shared: Any,
) -> None:
    """Write one HTML page that says whether to trust the model, and what it has learned."""
    from dubiety.cli import learning

    learning.report(files, output, folds, test, level, shared)


@app.command()
@with_options(labelling, modelling, splitting, reading, running, scripting)
def compare(
    table: Table,
    method: Annotated[list[str] | None, typer.Option(help="A method to try; repeatable.")] = None,
    hidden: Annotated[
        list[str] | None, typer.Option(help="Layer widths to try, such as 30,30; repeatable.")
    ] = None,
    **shared: Any,
) -> None:
    """Fit several methods or networks to the same rows, and score them side by side."""
    from dubiety.cli import learning

    learning.compare(table, method or [], hidden or [], shared)


@app.command()
@with_options(reading, running, scripting)
def suggest(
    model: Model,
    table: Table,
    count: Annotated[int, typer.Option("--count", "-n", help="How many rows to choose.")] = 10,
    goal: Annotated[str, typer.Option(help="learn, maximize or minimize.")] = "learn",
    best: Annotated[
        float | None, typer.Option(help="The value to beat; by default, the training rows' best.")
    ] = None,
    output: Rows = None,
    **shared: Any,
) -> None:
    """Choose which of a table's unlabelled rows to measure next."""
    from dubiety.cli import predicting

    predicting.suggest(model, table, count, goal, best, output, shared)


@app.command()
def export(
    model: Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The ONNX file to write.")],
    level: Level = 0.9,
) -> None:
    """Write a model as ONNX, to predict without Python."""
    from dubiety.cli import exporting

    exporting.run(model, output, level)


def main() -> None:
    # The libraries make a million objects, and walking them again and again would take a second.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(message)
            app()
    except DubietyError as error:
        _say(error)
        sys.exit(1)


def _say(message: object) -> None:
    line = "".join(letter if letter.isprintable() else " " for letter in str(message))
    print("dubiety:", " ".join(line.split()), file=sys.stderr)
