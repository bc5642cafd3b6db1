"""Neal's limit: the network with infinitely wide hidden layers, solved exactly."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dubiety.data import Data
from dubiety.errors import InputError, require_count
from dubiety.inference import calibration
from dubiety.inference.method import Method, Run
from dubiety.model.joint import Model
from dubiety.model.likelihoods import Bernoulli, Categorical, Gaussian, Likelihood
from dubiety.model.priors.base import NormalDensity
from dubiety.model.priors.hierarchical import GroupDensity
from dubiety.processes import activations, evidence, regression
from dubiety.processes.kernel import LayerVariances, NNGPKernel
from dubiety.processes.posterior import Process, standard_normal
from dubiety.runtime import budget

EXACT_ROWS = 4096
_INDUCING = 1024
_MOST_RELEVANCES = 128  # inputs that each get a variance of their own


@dataclass(frozen=True, kw_only=True)
class NNGP(Method):
    """The Gaussian process whose kernel is that of the infinitely wide network (Neal 1995).

    Only the depth, activations and biases of the network matter. Under the automatic prior, the
    variance of each layer and each input maximises the evidence of up to `tuning_rows` rows.
    `Normal` fixes them. Inference is exact up to 4,096 rows; beyond that, or if their number is
    given, it goes through `inducing` points.

    Classes are regressed on as indicators (Lee et al. 2018), and the scale that turns the result
    into logits is the one that best predicts each row from the others.

    Args:
        inducing: The number of inducing points. By default none, or 1,024 beyond 4,096 rows.
        tuning_rows: The most rows whose evidence sets the kernel. By default 1,024, or 512 for
            an activation whose kernel has no closed form.

    >>> net = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.ReLU(), torch.nn.Linear(1, 1))
    >>> x = torch.linspace(-2, 2, 100)[:, None]
    >>> posterior = dubiety.fit(net, (x, x.sin() + (90 * x).sin() / 10), "gaussian", method="nngp")
    >>> round(posterior.predict([[1.0]]).mean.item(), 1)  # one hidden unit could not do that
    0.8
    """

    name = "nngp"
    reuses_features = takes_weights = False
    inducing: int | None = None
    tuning_rows: int | None = None

    def check(self) -> None:
        for name, value in self.options().items():
            if value is not None:
                require_count(name, value)

    def takes(self, likelihood: Likelihood) -> bool:
        return type(likelihood) in (Gaussian, Categorical, Bernoulli)

    def fit(self, model: Model, run: Run) -> Process:
        if not self.takes(model.likelihood):
            given = model.likelihood.name if model.likelihood.is_built_in else "one of your own"
            raise InputError(
                "nngp takes the gaussian, categorical or bernoulli likelihood, not "
                f"{given}. Use method='laplace'."
            )
        model = replace(model, data=model.data.whole())
        x = _inputs(model)
        y, noise, h = _targets(model)
        inducing = self.inducing or (_INDUCING if len(x) > EXACT_ROWS else None)
        kernel, free = _prior(model, x)
        usual = 1024 if all(map(activations.is_analytic, kernel.layers)) else 512
        most = self.tuning_rows or min(2048, round(usual * math.sqrt(run.effort)))
        some = torch.randperm(len(x), generator=run.generator, device=x.device)[:most].sort().values
        size = min(len(x), inducing or len(x))
        budget.require(
            8
            * max(
                (3 * len(y) + 2) * size**2, (3 * len(y) + 6 * len(kernel.layers)) * len(some) ** 2
            ),
            f"The kernel matrices for {len(y):,} noise level(s)",
            "Use fewer inducing points or tuning_rows, or Gaussian(per_output=False).",
        )
        iterations = math.ceil(40 * math.sqrt(run.effort))
        with run.progress("Fitting the kernel", iterations + 2) as advance:
            kernel, h = evidence.maximise(
                kernel,
                noise,
                h,
                x[some],
                y[:, some],
                free=free,
                iterations=iterations,
                advance=advance,
            )
            if inducing:
                conditioned, value = regression.sparse(kernel, x, y, noise(h)[0], inducing)
            else:
                conditioned, value = regression.exact(kernel, x, y, noise(h)[0])
        posterior = Process(
            predictor=model.predictor, variances=kernel.variances, conditioned=conditioned
        )
        posterior.notes = {
            "network": f"{len(kernel.layers) - 1} hidden layer(s), made infinitely wide",
            "kernel": "fixed by the prior"
            if free == "none"
            else f"set by the evidence of {len(some):,} rows",
            "inference": f"{len(conditioned.points):,} inducing points" if inducing else "exact",
        }
        if not model.likelihood.has_classes:
            posterior.results["elbo" if inducing else "log_evidence"] = value + model.log_jacobian
            return replace(posterior, hyperparameters=h)
        rows = some if inducing else slice(None)
        moments = regression.left_out(conditioned, kernel, x[rows], y[:, rows])
        return _calibrated(posterior, *moments, model.data.sample[rows], run.generator)


def _inputs(model: Model) -> Tensor:
    """The rows ``(N, K)`` in float64, if the network has a limit that is known."""
    network, x = model.network, model.data.sample.x
    if not network.structure.dense or not isinstance(x, Tensor):
        leaves = (m for m in network.reference.module.modules() if not any(m.children()))
        raise InputError(
            "nngp needs a plain stack of Linear layers and elementwise activations that ends in a "
            f"Linear. This network has {', '.join(sorted({type(m).__name__ for m in leaves}))}, or "
            "joins them otherwise. Use method='ensemble' or 'laplace'."
        )
    names = {name for layer in network.structure.dense for name in (layer.weight, layer.bias)}
    if model.pretrained or names - {None, *network.layout.slots}:
        raise InputError(
            "nngp replaces every weight by its prior, so none can be pretrained, frozen or left "
            "out of `parameters`. Use method='laplace'."
        )
    return x.reshape(len(x), -1).double()


def _targets(model: Model) -> tuple[Tensor, evidence.NoiseModel, Tensor]:
    """Targets ``(G, N, T)``, how their noise depends on hyperparameters, and a start for those."""
    likelihood, y = model.likelihood, model.data.sample.y.double()
    if not likelihood.has_classes:
        zero = torch.zeros_like(y[None, :1])
        start = likelihood.start(0.7 * y[None], y)[0].double()
        shared = y.shape[1] == 1 or (len(start) <= 1 and not model.predictor.units.targets)

        def noise(h: Tensor) -> tuple[Tensor, Tensor]:
            variance = likelihood.given(zero, h[None]).variance.flatten()  # type: ignore[attr-defined]
            return variance[:1] if shared else variance, likelihood.log_prior(h[None])[0]

        return y[None] if shared else y.T[..., None], noise, start
    classes = math.prod(model.network.output_shape)
    if classes > y.shape[1]:
        y = (y == torch.arange(classes, device=y.device)).double() - 1 / classes
    else:  # a logit for each label
        y = y - 0.5
    y = y / y.square().mean().sqrt()
    return y[None], lambda h: ((2 * h).exp(), -((h[0] + 1) ** 2) / 8), -y.new_ones(1)


def _prior(model: Model, x: Tensor) -> tuple[NNGPKernel, str]:
    """The kernel that the prior gives or starts from, and which of its variances are free."""
    layers, prior, slots = model.network.structure.dense, model.prior, model.network.layout.slots
    biased = x.new_tensor([layer.bias is not None for layer in layers])
    if isinstance(prior, NormalDensity) and prior.precision.all():
        variance = 1 / float(prior.precision[0])
        weights = variance * x.new_tensor([layer.inputs for layer in layers[1:]])
        stated = LayerVariances(torch.full_like(x[0], variance), weights, variance * biased)
        return NNGPKernel(layers, stated), "none"
    if not isinstance(prior, GroupDensity):
        raise InputError(
            "nngp takes prior='auto' or priors.Normal. Under other priors a wide network need "
            "not become this Gaussian process, or any."
        )
    inputs, weights = torch.full_like(x[0], 1 / x.shape[1]), torch.full_like(biased[1:], 2)
    each = len(prior.group[slots[layers[0].weight].span].unique()) == x.shape[1]
    free = "inputs" if each and x.shape[1] <= _MOST_RELEVANCES else "layers"
    return NNGPKernel(layers, LayerVariances(inputs, weights, biased / 2)), free


def _calibrated(
    posterior: Process, mean: Tensor, variance: Tensor, rows: Data, generator: torch.Generator
) -> Process:
    """With the temperature that best predicts `rows`, whose moments are as if each were unseen."""
    deviates, every = standard_normal(mean[0, :1], generator), math.ceil(mean.numel() / 20_000)
    f = mean[:, ::every] + variance[:, ::every].sqrt() * deviates
    unseen = calibration.Unseen(f, f[:, 0, :0], rows[::every])
    found = calibration.measure(posterior.predictor.likelihood, [unseen], ["temperature"])
    return replace(posterior, deviates=deviates).calibrated(found, "from rows left out in turn")
