"""The model file: one safetensors file, with a JSON tree and a checksum in its metadata.

The tree holds plain values, tensors, and the dataclasses that have a tag. Reading builds only
those classes, so a file cannot run code.
"""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from dubiety.errors import DubietyError, InputError, InputTypeError
from dubiety.runtime import devices, version_1
from dubiety.runtime.files import PathLike, refusing, replacing
from dubiety.runtime.migrations import MIGRATIONS, Node
from dubiety.runtime.tags import TAGS

VERSION = 2

# Field metadata for a value that only fitting needs; it is read back as its default.
UNSAVED = {"saved": False}

_TAG_OF = {f"dubiety.{home}": tag for tag, home in TAGS.items()}


def write(path: PathLike, tree: Any) -> None:
    """Save `tree`, atomically."""
    header, tensors = _packed(tree)
    content = safetensors.torch.save(tensors, {"dubiety": header})
    with replacing(path) as draft:
        draft.write_bytes(content)


def read(path: PathLike) -> Any:
    """Load the tree that `write` saved."""
    return opened(path)[0]


def opened(path: PathLike) -> tuple[Any, bool]:
    """As `read`, with whether the file has a checksum, which one of version 1 has not."""
    with refusing("read", path):
        Path(path).open("rb").close()  # names the cause, where safetensors would not
        with undamaged(path), safetensors.safe_open(path, "pt") as file:
            header = (file.metadata() or {})["dubiety"]
            # Copied, so that the result does not change if the mapped file does.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    return _unpacked(header, tensors, path)


def dumps(tree: Any) -> tuple[str, bytes]:
    """`tree` as built-in values, for a pickle."""
    header, tensors = _packed(tree)
    return header, safetensors.torch.save(tensors)


def loads(header: str, content: bytes) -> Any:
    """The inverse of `dumps`."""
    with undamaged("The pickle"):
        tensors = safetensors.torch.load(content)
    return _unpacked(header, tensors, "The pickle")[0]


def is_storable(value: Any) -> bool:
    """Whether `value` is of a class that has a tag. A subclass of one is not."""
    return _home(value) in _TAG_OF


def moved(tree: Any, device: torch.device | str) -> Any:
    """A `tree` from `read`, with its tensors on `device`."""
    device = devices.with_float64(torch.device(device))
    if device.type == "cpu":
        return tree
    tensors: dict[str, Tensor] = {}
    node = _encode(tree, tensors)
    return _each_node(_decode(node, {key: t.to(device) for key, t in tensors.items()}), _build)


def _packed(tree: Any) -> tuple[str, dict[str, Tensor]]:
    tensors: dict[str, Tensor] = {}
    node = _encode(tree, tensors)
    header = {"version": VERSION, "tree": node, "checksum": checksum(node, tensors)}
    return json.dumps(header), tensors


def _unpacked(text: str, tensors: dict[str, Tensor], source: PathLike) -> tuple[Any, bool]:
    with undamaged(source):
        header = json.loads(text)
        if (version := header["version"]) <= VERSION:
            if version > 1 and header["checksum"] != checksum(header["tree"], tensors):
                raise ValueError("its checksum does not match")
            tree = _decode(header["tree"], tensors)
            if version == 1:
                tree = _each_node(tree, version_1.checked)
            for steps in (MIGRATIONS[old] for old in range(version, VERSION)):
                tree = _each_node(tree, lambda node, steps=steps: steps[node.tag](node.fields))  # type: ignore[misc]
            return _each_node(tree, _build), version > 1
    raise InputError(
        f"{source} has format version {version}, and this dubiety reads up to {VERSION}. "
        "Upgrade dubiety."
    )


@contextmanager
def undamaged(source: PathLike) -> Iterator[None]:
    """A block in which an unforeseen error means that `source` is damaged."""
    try:
        yield
    except (DubietyError, OSError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        cause = cause.strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{source} is cut short, damaged or not a dubiety model file ({cause})."
        ) from error


def checksum(node: Any, tensors: dict[str, Tensor]) -> str:
    """The SHA-256 of a JSON value, and of the names, types, shapes and bytes of `tensors`."""
    digest = hashlib.sha256(json.dumps(node).encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(
                tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
            )
    return digest.hexdigest()


def _home(value: Any) -> str:
    return f"{type(value).__module__}:{type(value).__qualname__}"


def _saved_fields(cls: Any) -> list[str]:
    return [f.name for f in dataclasses.fields(cls) if f.init and f.metadata != UNSAVED]


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return _encode(value.tolist(), tensors)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        key = str(len(tensors))
        tensors[key] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return {"tensor": key}
    if isinstance(value, list):
        return [_encode(item, tensors) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _encode(list(value), tensors)}
    if isinstance(value, dict):
        return {"dict": {key: _encode(item, tensors) for key, item in value.items()}}
    if is_storable(value):
        fields = {name: _encode(getattr(value, name), tensors) for name in _saved_fields(value)}
        return {"class": _TAG_OF[_home(value)], "fields": fields}
    raise InputTypeError(f"A {type(value).__name__} cannot be saved in a model file.")


def _decode(node: Any, tensors: dict[str, Tensor]) -> Any:
    match node:
        case list():
            return [_decode(item, tensors) for item in node]
        case {"tensor": key}:
            return tensors[key]
        case {"tuple": items}:
            return tuple(_decode(items, tensors))
        case {"dict": dict() as items}:
            return {key: _decode(item, tensors) for key, item in items.items()}
        case {"class": tag, "fields": dict() as fields}:
            return Node(tag, _decode({"dict": fields}, tensors))
    return node


def _each_node(tree: Any, change: Callable[[Node], Any]) -> Any:
    """`tree` with `change` applied to its nodes, the innermost first."""
    match tree:
        case list() | tuple():
            return type(tree)(_each_node(item, change) for item in tree)
        case dict():
            return {key: _each_node(item, change) for key, item in tree.items()}
        case Node():
            return change(Node(tree.tag, _each_node(tree.fields, change)))
    return tree


def _build(node: Node) -> Any:
    cls = resolve_name(f"dubiety.{TAGS[node.tag]}")
    # A default could change, and a prediction with it. A method's options only record the call.
    missing = set(_saved_fields(cls)) - node.fields.keys()
    if missing and not node.tag.startswith("method."):
        raise ValueError(f"{node.tag} lacks {', '.join(sorted(missing))}")
    return cls(**node.fields)
