"""Each page's Python examples run, in order, in one namespace."""

import inspect
import re
from pathlib import Path

import pytest

import dubiety

ROOT = Path(__file__).parent.parent
EVERY = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = {
    str(page.relative_to(ROOT)): blocks
    for page in EVERY
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.S | re.M))
}


@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for block in PAGES[page]:
        exec(compile(block, page, "exec"), namespace)


def test_the_reference_names_everything_public():
    text = (ROOT / "docs/reference.md").read_text("utf-8")
    modules = [dubiety.likelihoods, dubiety.methods, dubiety.metrics, dubiety.plots, dubiety.priors]
    names = {name for module in (dubiety, *modules) for name in module.__all__} - {"resolve"}
    assert [name for name in names if not re.search(rf"`{name}\b", text)] == []


@pytest.mark.parametrize("page", EVERY, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_help_lists_every_parameter():
    modules = [dubiety.likelihoods, dubiety.methods, dubiety.priors]
    public = [getattr(module, name) for module in modules for name in module.__all__]
    public += [
        dubiety.BayesianRegressor,
        dubiety.BayesianClassifier,
        dubiety.Posterior,
        dubiety.fit,
    ]
    unlisted = [
        f"{thing.__name__}.{name}"
        for thing in public
        for name in inspect.signature(thing).parameters
        if not re.search(rf"^ +(\w+, )*{name}(, \w+)*:", thing.__doc__, re.M)
    ]
    assert unlisted == []
