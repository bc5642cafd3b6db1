"""A damaged or edited model file, of either version, gets a one-line refusal."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import safetensors.torch
from released import cases

import dubiety
from dubiety import DubietyError, cli

RELEASED = Path(cases.__file__).with_name("v1")


@pytest.fixture(params=[1, 2], ids=["version 1", "version 2"])
def copied(request, tmp_path):
    def copy(name):
        path = shutil.copy(RELEASED / f"{name}.dub", tmp_path / f"{name}.dub")
        if request.param == 2:
            cases.opened(path)[0].save(path)
        return path

    return copy


def edit(path, field, change):
    """Apply `change` to the first node that has `field`, and to the file's tensors."""
    with safetensors.safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["dubiety"])
    tensors = {key: tensor.clone() for key, tensor in safetensors.torch.load_file(path).items()}

    def nodes(tree):
        if isinstance(tree, dict) and field in tree.get("fields", ()):
            yield tree
        if isinstance(tree, dict | list):
            for child in tree.values() if isinstance(tree, dict) else tree:
                yield from nodes(child)

    change(next(nodes(header["tree"])), field, tensors)
    tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, path, {"dubiety": json.dumps(header)})


def shortened(node, field, tensors):
    key = node["fields"][field]["tensor"]
    tensors[key] = tensors[key][..., :-3]


def zeroed(node, field, tensors):
    tensors[node["fields"][field]["tensor"]].view(-1)[100:1124] = 0


def dropped(node, field, tensors):
    del node["fields"][field]


def becomes(value):
    return lambda node, field, tensors: node["fields"].update({field: value})


def tagged(tag):
    return lambda node, field, tensors: node.update({"class": tag})


EDITS = {
    "zeroed draws": ("table-mclmc", "states", zeroed),
    "zeroed draws of a posterior": ("network-fixed-student", "states", zeroed),
    "zeroed covariance": ("table-laplace", "root", zeroed),
    "zeroed process": ("table-nngp", "root", zeroed),
    "short draws": ("table-mclmc", "states", shortened),
    "short draws of a posterior": ("network-ensemble", "states", shortened),
    "short units": ("table-mclmc", "shift", shortened),
    "short probe": ("network-diagonal", "probe", shortened),
    "target shape": ("table-mclmc", "target_shape", becomes({"tuple": [3]})),
    "widths": ("table-mclmc", "widths", becomes([3, 4, 2])),
    "levels": ("table-mclmc", "levels", becomes(["York"])),
    "text for a number": ("table-mclmc", "centre", becomes("middle")),
    "nothing for a posterior": ("network-diagonal", "posterior", becomes(None)),
    "missing field": ("table-laplace", "hyperparameters", dropped),
    "unknown tag": ("table-mclmc", "states", tagged("Popen")),
    "another tag": ("table-mclmc", "states", tagged("Units")),
}


@pytest.mark.parametrize("kind", EDITS)
def test_an_edited_file_is_refused(copied, kind):
    name, field, change = EDITS[kind]
    edit(path := copied(name), field, change)
    with pytest.raises(DubietyError) as refusal:
        cases.opened(path)
    assert "\n" not in str(refusal.value)


def test_a_zeroed_block_anywhere_in_a_new_file_is_refused(tmp_path):
    cases.opened(RELEASED / "table-laplace.dub")[0].save(path := tmp_path / "model.dub")
    whole = path.read_bytes()
    for start in range(0, len(whole) - 4096, 2048):
        path.write_bytes(whole[:start] + bytes(4096) + whole[start + 4096 :])
        with pytest.raises(DubietyError, match="damaged"):
            dubiety.load(path)


@pytest.mark.parametrize("kind", ["zeroed draws", "widths", "unknown tag"])
def test_the_command_says_one_line(copied, kind, tmp_path, monkeypatch, capsys):
    name, field, change = EDITS[kind]
    edit(path := copied(name), field, change)
    cases.table(6, 1)[0].to_csv(table := tmp_path / "new.csv", index=False)
    monkeypatch.setattr(sys, "argv", ["dubiety", "predict", str(path), str(table)])
    monkeypatch.setattr(cli.gc, "set_threshold", lambda _: None)
    with pytest.raises(SystemExit, match="1"):
        cli.main()
    assert len(capsys.readouterr().err.splitlines()) == 1
