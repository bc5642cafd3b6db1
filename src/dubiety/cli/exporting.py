"""The `export` command."""

from pathlib import Path

from dubiety.analysis.export import export
from dubiety.cli import inputs, output
from dubiety.errors import require_level


def run(model_path: Path, path: Path, level: float) -> None:
    output.check(path, model_path)
    require_level(level, "--level")
    about = export(inputs.load_model(model_path, {}), path, level)
    columns = ", ".join(f"{len(about[name])} of {name}" for name in ("numbers", "labels", "dates"))
    output.remark(f"Wrote {path}. Columns in: {columns}. Out: {', '.join(about['outputs'])}.")
