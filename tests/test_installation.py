"""The demo runs from an installed copy, away from the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.version import Version

ROOT = Path(__file__).parent.parent


def assert_covers(printed):
    assert 0.8 < float(re.search(r"coverage +(\S+)", printed)[1]) < 0.98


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
    assert_covers(run(tmp_path / "site/bin/dubiety", "demo", env=environment).stdout)


@pytest.mark.slow
def test_the_demo_with_the_lowest_version_of_each_dependency(tmp_path):
    """It downloads about 3 GB, most of which is torch's CUDA libraries."""
    from uv import find_uv_bin

    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    home = tmp_path / "lowest"

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    uv, python = (find_uv_bin(), "--no-cache"), ("--python", home / "bin/python")
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    try:
        run(*uv, "venv", "--python", sys.executable, home)
        run(*uv, "pip", "install", *python, "--resolution", "lowest-direct", ROOT, *needs)
        installed = dict(re.findall(r"(\S+)==(\S+)", run(*uv, "pip", "freeze", *python)))
        bounds = {name: Version(bound) for name, bound in (need.split(">=") for need in needs)}
        assert {name: Version(installed[name]) for name in bounds} == bounds
        assert "predict" in run(home / "bin/dubiety", "--help")
        assert_covers(run(home / "bin/dubiety", "demo"))
    finally:
        shutil.rmtree(home, ignore_errors=True)


@pytest.mark.slow
def test_with_nowhere_to_cache_compiled_code(tmp_path):
    """Files stand where the folders would go, since permissions do not stop the superuser."""
    site, home = tmp_path / "site", tmp_path / "home"
    shutil.copytree(ROOT / "src", site, ignore=shutil.ignore_patterns("__pycache__"))
    for blocked in [home, *(path.with_name("__pycache__") for path in site.rglob("__init__.py"))]:
        blocked.touch()
    places = {"PYTHONPATH": site, "HOME": home, "XDG_CACHE_HOME": home, "NUMBA_CACHE_DIR": home}
    environment = os.environ | {name: str(path) for name, path in places.items()}
    script = "import dubiety; x = [[n] for n in range(20)]; y = [n + n % 2 for n in range(20)]\n"
    script += "print(dubiety.BayesianRegressor(effort='quick').fit(x, y).score(x, y))"
    script += "; print(dubiety.__file__)"
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert float(printed.split()[0]) > 0.9
    assert str(site) in printed
