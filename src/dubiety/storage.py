"""The model file: one safetensors file, with a JSON tree in its metadata.

The tree holds plain values, tensors, and dataclasses marked `storable`. Reading builds only
those classes, so a file cannot run code. A stored class's name and fields are part of the
format: changing them needs a new `VERSION` and a migration.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import safetensors
import safetensors.torch
import torch

from dubiety.errors import InputError, InputTypeError
from dubiety.files import PathLike, refusing, replacing

VERSION = 1

# Field metadata for a value that only fitting needs; it is read back as its default.
UNSAVED = {"saved": False}

_Class = TypeVar("_Class", bound=type)
_classes: dict[str, type] = {}


def storable(cls: _Class) -> _Class:
    """Let a dataclass be written to a model file, under its class name."""
    if _classes.setdefault(cls.__name__, cls).__module__ != cls.__module__:
        raise TypeError(f"Two storable classes are called {cls.__name__}.")
    return cls


def write(path: PathLike, tree: Any) -> None:
    """Save `tree`, atomically."""
    tensors: dict[str, torch.Tensor] = {}
    header = json.dumps({"version": VERSION, "tree": _encode(tree, tensors)})
    content = safetensors.torch.save(tensors, {"dubiety": header})
    with replacing(path) as draft:
        draft.write_bytes(content)


def read(path: PathLike) -> Any:
    """Load the tree that `write` saved."""
    try:
        with refusing("read", path):
            Path(path).open("rb").close()  # names the cause, where safetensors would not
            with safetensors.safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {})["dubiety"])
                # Copied, so that the result does not change if the mapped file does.
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        if header["version"] <= VERSION:
            return _decode(header["tree"], tensors)
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is cut short, damaged or not a dubiety model file ({error})."
        ) from error
    raise InputError(
        f"{path} has format version {header['version']}, and this dubiety reads up to "
        f"{VERSION}. Upgrade dubiety."
    )


def moved(tree: Any, device: torch.device | str) -> Any:
    """A `tree` from `read`, with its tensors on `device`."""
    if torch.device(device).type == "cpu":
        return tree
    tensors: dict[str, torch.Tensor] = {}
    node = _encode(tree, tensors)
    return _decode(node, {key: tensor.to(device) for key, tensor in tensors.items()})


def _encode(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return _encode(value.tolist(), tensors)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.Tensor):
        key = str(len(tensors))
        tensors[key] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return {"tensor": key}
    if isinstance(value, list):
        return [_encode(item, tensors) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _encode(list(value), tensors)}
    if isinstance(value, dict):
        return {"dict": {key: _encode(item, tensors) for key, item in value.items()}}
    if dataclasses.is_dataclass(value) and _classes.get(type(value).__name__) is type(value):
        saved = [f.name for f in dataclasses.fields(value) if f.metadata != UNSAVED]
        fields = {name: _encode(getattr(value, name), tensors) for name in saved}
        return {"class": type(value).__name__, "fields": fields}
    raise InputTypeError(f"A {type(value).__name__} cannot be saved in a model file.")


def _decode(node: Any, tensors: dict[str, torch.Tensor]) -> Any:
    match node:
        case list():
            return [_decode(item, tensors) for item in node]
        case {"tensor": key}:
            return tensors[key]
        case {"tuple": items}:
            return tuple(_decode(items, tensors))
        case {"dict": dict() as items}:
            return {key: _decode(item, tensors) for key, item in items.items()}
        case {"class": name, "fields": fields}:
            return _classes[name](**_decode({"dict": fields}, tensors))
    return node
