"""The demo runs from an installed copy, away from the checkout."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_demo(source, tmp_path):
    def run(*command, **options):
        return subprocess.run(command, cwd=tmp_path, check=True, text=True, stdout=-1, **options)

    pip = (sys.executable, "-m", "pip", "--quiet")
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", ROOT)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", "site", package)
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    home = run(sys.executable, "-c", "import dubiety; print(dubiety.__file__)", env=environment)
    assert (
        Path(home.stdout.strip()).with_name("py.typed").samefile(tmp_path / "site/dubiety/py.typed")
    )
    printed = run(tmp_path / "site/bin/dubiety", "demo", env=environment).stdout
    assert 0.8 < float(re.search(r"coverage +(\S+)", printed)[1]) < 0.98
