"""What a model file keeps of a network, and how that is put onto a fresh instance."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dubiety import data
from dubiety.data import Inputs
from dubiety.errors import InputError
from dubiety.network.network import Network
from dubiety.network.probing import GPU_ROUNDING, agree
from dubiety.network.reference import tensors_of, with_tensors
from dubiety.runtime import randomness


@dataclass(frozen=True)
class Snapshot:
    """Every parameter and buffer, and a fingerprint that tells the architecture from others.

    The fingerprint is the output for `probe`, which is made up so that no training row is saved.
    """

    tensors: dict[str, Tensor]
    random: list[str]
    statistics: dict[str, Tensor]
    probe: Inputs
    fingerprint: Tensor

    @classmethod
    def of(cls, network: Network) -> "Snapshot":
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
        reference = network.reference
        names = list(network.layout.slots)
        return cls(tensors_of(reference.module), names, reference.statistics, probe, fingerprint)

    def onto(self, module: nn.Module) -> Network:
        """The saved network, using `module` for its architecture alone."""
        module = with_tensors(module, self.tensors, "This is not the network that was saved")
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name in self.random)
        network = Network(module, self.probe)
        network.reference.statistics = self.statistics
        found, expected = _fingerprint(network, self.probe), self.fingerprint
        if not agree(expected, found, max(network.rounding, GPU_ROUNDING)):
            raise InputError(
                "This is not the network that was saved: its parameters have the same shapes, "
                "but it computes another function. Check its activations and options."
            )
        return network


def _fingerprint(network: Network, probe: Inputs) -> Tensor:
    # Shifted, because a layer that starts at zero would hide everything before it.
    wobble = torch.arange(network.size, device=network.device, dtype=torch.float64).sin()
    weights = network.weights + 0.03 * wobble.to(network.dtype)
    return network.reference.forward(network.layout, weights[None], probe)
