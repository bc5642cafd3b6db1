"""Networks that the user has trained, members or snapshots, as one posterior."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from dubiety.errors import InputError
from dubiety.inference import starts
from dubiety.inference.method import Method, Run
from dubiety.inference.samples import Samples
from dubiety.model.joint import Model
from dubiety.network import Network
from dubiety.network.probing import agree
from dubiety.network.reference import Reference, private_copy, tensors_of, with_tensors


@dataclass(frozen=True, eq=False)
class TrainedNetworks(Method):
    """Each of the `networks` is one draw, with its own buffers, such as BatchNorm's statistics."""

    name = "trained networks"
    reuses_features = False
    networks: list[nn.Module] = field(repr=False)

    @classmethod
    def of(cls, networks: Sequence[nn.Module]) -> "TrainedNetworks":
        """From private copies of `networks`, whose tensors must have the same names and shapes."""
        copies = [private_copy(network) for network in networks]
        if len(copies) < 2:
            raise InputError("A list of networks needs at least two. Give one by itself.")
        for number, other in enumerate(copies[1:], 2):
            with_tensors(copies[0], tensors_of(other), f"Network {number} is unlike the first")
        return cls(copies)

    def module(self) -> nn.Module:
        """The first network, in which just the parameters that differ are trainable."""
        module, differing = private_copy(self.networks[0]), self._differing()
        if not any(name in differing for name, _ in module.named_parameters()):
            raise InputError(
                "The networks all have the same weights. Keep each snapshot with "
                "copy.deepcopy(network), since training changes a network in place."
            )
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name in differing)
        return module

    def fit(self, model: Model, run: Run) -> Samples:
        network, count = model.network, len(self.networks)
        members = [tensors_of(member) for member in self.networks]
        weights = torch.stack([network.layout.flatten(m).to(network.weights) for m in members])
        network.reference.statistics = {
            name: torch.stack([member[name].to(network.device) for member in members])
            for name in self._differing()
            if name not in network.tensors
        }
        self._require_same_function(network, weights)
        states = torch.cat([weights, starts.best_noise(model, weights).expand(count, -1)], 1)
        notes = {"training": f"none: {count} networks were given"}
        return Samples(predictor=model.predictor, states=states[None], notes=notes)

    def _differing(self) -> list[str]:
        first, *others = map(tensors_of, self.networks)
        return [
            name
            for name, tensor in first.items()
            if any(not torch.equal(tensor, other[name].to(tensor)) for other in others)
        ]

    def _require_same_function(self, network: Network, weights: Tensor) -> None:
        """Refuse a network that differs from the first in more than its tensors."""
        found = network.forward(weights, network.example)
        for number, member in enumerate(self.networks):
            own = Reference(member.to(network.device))
            own.suppress_dropout = network.reference.suppress_dropout
            expected = own.call(network.example).reshape(found.shape[1:]).to(found)
            if not agree(expected, found[number], max(1e-4, network.rounding)):
                raise InputError(
                    f"Network {number + 1} has the shapes of the first, but computes another "
                    "function of its weights. Check its activations and options."
                )
