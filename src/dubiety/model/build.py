"""From a module, rows, a likelihood and a prior to a `Model`, with the checks that this needs."""

from collections.abc import Sequence

from torch import Tensor, nn

from dubiety.data import Inputs, Rows, Shards
from dubiety.errors import InputError
from dubiety.model.joint import Model
from dubiety.model.likelihoods import Likelihood
from dubiety.model.predictor import Predictor
from dubiety.model.priors import Prior
from dubiety.model.standardisation import Units
from dubiety.network import Network, trains_only_adapter
from dubiety.network.language_models import require_shifted

# Multiply-adds in one pass over the data, beyond which a trained network counts as large.
TRAINED_WORK = 2e7


def build_model(
    module: nn.Module,
    data: Rows,
    likelihood: Likelihood,
    prior: Prior,
    parameters: str | Sequence[str] = "all",
    pretrained: bool = False,
) -> Model:
    """Probe the module, choose the units, and bind the likelihood and the prior.

    `parameters` of ``"auto"`` are a large network's last layer, unless only an adapter trains.
    """
    sample = data.sample
    network = Network(module, sample.x, "all" if parameters == "auto" else parameters)
    large = len(data) * network.work_per_row > TRAINED_WORK
    if parameters == "auto" and large and not trains_only_adapter(module):
        network.select("last_layer")
    if (final := network.structure.final_operation) in likelihood.applies:
        raise InputError(
            f"The network ends in {final}, but the {likelihood.name} likelihood needs the raw "
            "outputs and applies its own link. Remove that last step."
        )
    if isinstance(data, Shards) and network.reference.norms and not pretrained:
        data.require_alike("BatchNorm sees only one process's at a time")
    likelihood = likelihood.for_network(sample.y, network.output_shape, final)
    y = likelihood.targets(sample.y, network.output_shape).to(network.device)
    shape, y = tuple(y.shape[1:]), y.reshape(len(y), -1)
    if likelihood.has_classes:
        require_shifted(network, sample.x, sample.y)
    units = Units()
    # A stated prior, or trained weights, refer to the user's own units.
    if prior.standardises and not pretrained:
        means = y if likelihood.outputs_are_means else None
        units = Units.standardising(network, sample.x if prior.standardises_inputs else None, means)
        if means is not None and units.targets is None:
            _require_reach(network, network.cast(units.inward(sample[:64].x)), y)
    unit = units.targets.scale if units.targets else y.new_ones(y.shape[1]).double()
    if likelihood.outputs_are_means:
        y = (units.targets.inward(y) if units.targets else y).to(network.dtype)
    predictor = Predictor(network, likelihood.bind(y, unit), units, shape, sample.columns)
    density = prior.bind(network.layout, network.weights)
    return Model(predictor, density, data.mapped(predictor.inward), pretrained)


def _require_reach(network: Network, x: Inputs, y: Tensor) -> None:
    """Refuse targets that cannot be standardised, and lie beyond where training would get."""
    outputs = network.forward_all(network.weights[None], x)
    size, reach = (float(values.double().square().mean().sqrt()) for values in (y, outputs))
    if size > 20 * max(1, reach):
        raise InputError(
            f"y is of size {size:.3g}, and the untrained network's output of size {reach:.3g}. "
            "Standardise y, or end the network with a Linear layer, which can take on y's units."
        )
