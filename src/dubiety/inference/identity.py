"""Making sure that every process, and every resumption, works on the same fit."""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from typing import Any

import torch
from torch import nn

from dubiety.data import Rows
from dubiety.errors import InputError, require_positive
from dubiety.network import Network, Snapshot
from dubiety.network.probing import GPU_ROUNDING, agree
from dubiety.network.reference import private_copy, tensors_of, with_tensors
from dubiety.runtime.checkpoints import Checkpoint
from dubiety.runtime.files import PathLike
from dubiety.runtime.ranks import Ranks


@contextmanager
def same_fit(
    module: nn.Module,
    data: Rows,
    options: dict[str, Any],
    seed: int,
    ranks: Ranks,
    path: PathLike | None,
    seconds: float,
) -> Iterator[nn.Module]:
    """A block for the fit, with the module to fit.

    Its weights are the first process's. If they are untrained, a resumed fit has those of the run
    that it continues, so a script need not seed its network.
    """
    if ranks.size == 1 and path is None:
        yield module
        return
    identity = {name: _text(repr(value)) for name, value in options.items()}
    if any(other != (identity, path is None) for other in ranks.gather((identity, path is None))):
        raise InputError("The processes of a distributed fit must call it with the same options.")
    module = private_copy(module)
    tensors = ranks.first({name: t.detach().cpu() for name, t in tensors_of(module).items()})
    if path is None:
        yield with_tensors(module, tensors, "This is not the first process's network")
        return
    require_positive("checkpoint_seconds", seconds, above=-1)
    frozen = {name: tensors[name] for name, t in module.named_parameters() if not t.requires_grad}
    noise_prior = getattr(options["likelihood"], "noise_prior", None)
    identity |= {
        "noise_prior": repr(getattr(noise_prior, "base_dist", None)),  # its own repr has no scale
        "seed": str(seed),
        "data": str(data.fingerprint()[0]),
        "network": _checksum(module, tensors if options["pretrained"] else frozen),
        "device": str(sorted({str(tensor.device) for tensor in module.parameters()})),
        "processes": str(ranks.size),
        "version": metadata.version("dubiety"),
    }
    checkpoint = Checkpoint(path, seconds, identity, ranks)
    if not options["pretrained"]:
        tensors = ranks.first(checkpoint.start(tensors))
    module = with_tensors(module, tensors, "This is not the network that the fit began with")
    outputs = Snapshot.of(Network(module, data.sample.x, options["parameters"])).fingerprint
    checkpoint.require_function(outputs.cpu(), partial(agree, rounding=GPU_ROUNDING))
    with checkpoint.active():
        yield module


def _text(shown: str) -> str:
    return re.sub(r" at 0x\w+", "", shown)


def _checksum(module: nn.Module, tensors: dict[str, torch.Tensor]) -> str:
    layers = [(type(layer).__name__, _text(layer.extra_repr())) for layer in module.modules()]
    forms = [(name, t.shape, t.dtype, t.requires_grad) for name, t in module.named_parameters()]
    total = zlib.crc32(repr((layers, forms)).encode())
    for tensor in tensors.values():
        total = zlib.crc32(tensor.reshape(-1).contiguous().view(torch.uint8).numpy().data, total)
    return str(total)
