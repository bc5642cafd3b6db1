"""The `dubiety` command: its arguments. The work, and torch, are imported only when needed."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from dubiety.errors import DubietyError

app = typer.Typer(
    help="Predictions with honest error bars, from a table.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Table = Annotated[Path, typer.Argument(help="A CSV file with a header.", show_default=False)]


@app.command()
def demo() -> None:
    """Fit and predict a table that scikit-learn bundles, and print held-out scores."""
    from dubiety.cli import demonstration

    demonstration.run()


@app.command()
def fit(
    table: Table,
    target: Annotated[str, typer.Option(help="The column to predict.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The model file to write.")],
    ignore: Annotated[
        list[str] | None, typer.Option(help="A column to leave out; repeatable.")
    ] = None,
    task: Annotated[str, typer.Option(help="auto, regression or classification.")] = "auto",
    method: Annotated[str, typer.Option(help="An inference method's name.")] = "auto",
    effort: Annotated[str, typer.Option(help="quick, default or thorough.")] = "default",
    seed: Annotated[int, typer.Option(help="The same seed gives the same model.")] = 0,
) -> None:
    """Learn to predict one column of a table from the others."""
    from dubiety.cli import commands

    options = {"method": method, "effort": effort, "random_state": seed}
    commands.fit(table, target, output, ignore or [], task, options)


@app.command()
def predict(
    model: Annotated[Path, typer.Argument(help="A file from `dubiety fit`.", show_default=False)],
    table: Table,
    level: Annotated[float, typer.Option(help="The probability within the interval.")] = 0.9,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A CSV file; standard output by default.")
    ] = None,
) -> None:
    """Add predictions and their error bars to a table."""
    from dubiety.cli import commands

    commands.predict(model, table, level, output)


def main() -> None:
    try:
        app()
    except DubietyError as error:
        print("dubiety:", " ".join(str(error).split()), file=sys.stderr)
        sys.exit(1)
