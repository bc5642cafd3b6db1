"""What a model file keeps of a network, and how that is put onto a fresh instance."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dubiety import data
from dubiety.data import Inputs
from dubiety.errors import InputError
from dubiety.network.network import Network
from dubiety.network.probing import GPU_ROUNDING, agree
from dubiety.network.reference import private_copy, tensors_of, untie, with_tensors
from dubiety.runtime import randomness, storage


@dataclass(frozen=True)
class Snapshot:
    """Every parameter and buffer, and a fingerprint that tells the architecture from others.

    The fingerprint is the output for `probe`, which is made up so that no training row is saved.
    Frozen parameters, which are as the user gave them, may be left out of `tensors`. Each is then
    `omitted`, with its type and checksum.
    """

    tensors: dict[str, Tensor]
    random: list[str]
    statistics: dict[str, Tensor]
    probe: Inputs
    fingerprint: Tensor
    trained: list[str]  # parameters that the fit gave their values
    omitted: dict[str, tuple[str, str]]

    @classmethod
    def of(cls, network: Network, frozen: bool = True) -> "Snapshot":
        """That of `network`, with or without its `frozen` parameters."""
        network.reference.shared_memory.require_unchanged()
        generator = randomness.seeded(0, network.device)

        def invent(part: Tensor) -> Tensor:
            if part.is_floating_point():
                return torch.empty_like(part).uniform_(generator=generator)
            if part.dtype == torch.bool:  # a mask, of either sense, should leave something
                return (torch.ones_like(part).cumsum(-1) % 2).bool()
            return torch.ones_like(part)

        def marked(part: Tensor) -> Tensor:
            """With the tokens that every row has, such as an end mark that the module needs."""
            if part.is_floating_point() or part.dtype == torch.bool:
                return invent(part)
            common = part.unique()
            for row in part:
                common = common[torch.isin(common, row)]
            row = common.repeat(part[0].numel())[: part[0].numel()]
            return row.view_as(part[0]).expand_as(part).clone() if len(common) else invent(part)

        try:
            fingerprint = _fingerprint(network, probe := data.each(invent, network.example))
        except InputError:
            fingerprint = _fingerprint(network, probe := data.each(marked, network.example))
        reference, random = network.reference, list(network.layout.slots)
        trained = [name for name, t in network.tensors.items() if t in reference.trained]
        omitted = {
            name: (str(tensor.dtype).removeprefix("torch."), storage.checksum(None, {name: tensor}))
            for name, tensor in network.tensors.items()
            if not (frozen or name in random or name in trained)
        }
        tensors = {
            name: t for name, t in tensors_of(reference.module).items() if name not in omitted
        }
        return cls(tensors, random, reference.statistics, probe, fingerprint, trained, omitted)

    def onto(self, module: nn.Module) -> Network:
        """The saved network, using `module` for its architecture and the `omitted` parameters."""
        module, problem = private_copy(module), "This is not the network that was saved"
        if (self.tensors.keys() | self.omitted.keys()) - tensors_of(module).keys():
            untie(module, self.random)
        own, tensors = tensors_of(module), dict(self.tensors)
        for name, (dtype, checksum) in self.omitted.items():
            if name not in own:
                raise InputError(f"{problem}: it has no {name}.")
            tensors[name] = own[name].detach().to(getattr(torch, dtype))
            if storage.checksum(None, {name: tensors[name]}) != checksum:
                raise InputError(
                    f"{problem}: {name} has other values. The file holds no frozen weights, so "
                    "it needs the very ones that were fitted."
                )
        module = with_tensors(module, tensors, problem)
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name in self.random)
        network = Network(module, self.probe, owned=self.tensors.keys())
        network.reference.trained = {t for k, t in network.tensors.items() if k in self.trained}
        network.reference.statistics = self.statistics
        found, expected = _fingerprint(network, self.probe), self.fingerprint
        if not agree(expected, found, max(network.rounding, GPU_ROUNDING)):
            raise InputError(
                f"{problem}: its parameters have the same shapes, but it computes another "
                "function. Check its activations and options."
            )
        return network


def _fingerprint(network: Network, probe: Inputs) -> Tensor:
    # Shifted, because a layer that starts at zero would hide everything before it.
    wobble = torch.arange(network.size, device=network.device, dtype=torch.float64).sin()
    weights = network.weights + 0.03 * wobble.to(network.dtype)
    return network.plain().forward(weights[None], probe)
