"""Likelihoods that users write, and what a model file keeps of them."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from scipy import optimize
from torch import Tensor, distributions

from dubiety.errors import InputError, InputTypeError
from dubiety.model.distributions.from_torch import FromTorch, unchecked
from dubiety.model.distributions.observation import Choices, Observation
from dubiety.model.likelihoods.base import Likelihood, differentiate, squeezed
from dubiety.network import Network
from dubiety.runtime import storage

_MOST_OUTPUTS = 64  # that are tried, where an estimator must find how many a function needs


@dataclass(frozen=True)
class Custom(Likelihood):
    """Any distribution from `torch.distributions`. `fit` takes the bare function too.

    Args:
        function: From outputs ``(N, ...)``, as the network gives them, to the distribution of
            those rows' targets.
        output_shape: That of one row's outputs. The fit finds it; for an estimator it is the
            fewest that the function can take, unless it is given.
        shape: That of one row's targets. The fit finds it.

    >>> x = torch.randn(300, 1)
    >>> y = torch.distributions.Gamma(4.0, 4 / x[:, 0].exp()).sample()
    >>> gamma = lambda f: torch.distributions.Gamma(4.0, 4 / f[..., 0].exp())
    >>> posterior = dubiety.fit(torch.nn.Linear(1, 1), (x, y), gamma, method="laplace")
    >>> round(posterior.predict([[0.0]]).mean.item())
    1
    """

    function: Callable[[Tensor], distributions.Distribution]
    output_shape: tuple[int, ...] | None = None
    shape: tuple[int, ...] | None = None

    @property
    def pure(self) -> bool:
        return False

    @property
    def is_identifiable(self) -> bool:
        return False

    def given(self, f: Tensor, h: Tensor) -> Observation:
        made, rows = self._distribution(f), f.shape[:2]
        while isinstance(made, distributions.Independent):
            made = made.base_dist
        if type(made) is distributions.Bernoulli:
            return Choices.binary(made.logits.reshape(*rows, -1))
        if type(made) is distributions.Categorical:
            return Choices(made.logits.reshape(*rows, -1, made.logits.shape[-1]))
        return FromTorch(self._distribution, f)

    def log_prob(self, f: Tensor, y: Tensor, h: Tensor) -> Tensor:
        return FromTorch(self._distribution, f).unchecked_log_prob(y).sum(2)

    def outputs(self, y: Tensor) -> int:
        if self.output_shape is not None:
            return math.prod(self.output_shape)
        refusals = []
        for count in range(1, _MOST_OUTPUTS + 1):
            try:
                self.for_network(y, (count,), None).targets(y, (count,))
                return count
            except InputError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def for_network(self, y: Tensor, output_shape: tuple[int, ...], final: str | None) -> Self:
        own = replace(self, output_shape=output_shape, shape=tuple(y.shape[1:]))
        try:
            made = own._distribution(y.new_ones(1, 3, math.prod(output_shape), dtype=torch.float))
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"The likelihood's function fails on outputs of shape {(3, *output_shape)}: "
                f"{str(error).splitlines()[0]}"
            ) from error
        if squeezed(made.batch_shape + made.event_shape) != squeezed((3, *y.shape[1:])):
            drawn = (len(y), *(made.batch_shape + made.event_shape)[1:])
            raise self._mismatch(y, output_shape, f"targets shaped as its draws, {drawn}")
        return own

    def target_shape(self, output_shape: tuple[int, ...]) -> tuple[int, ...]:
        raise InputError(f"X gives outputs of shape {output_shape}, unlike those of the fit.")

    def targets(self, y: Tensor, output_shape: tuple[int, ...]) -> Tensor:
        made: Any = self._distribution(y.new_ones(len(y), 1, math.prod(output_shape)).double())
        if not any(isinstance(v, Tensor) for v in vars(made.support).values()):
            values = y.double().reshape(made.batch_shape + made.event_shape)
            inside = made.support.check(values).reshape(len(y), -1).all(1)
            if inside.all():  # a density may be zero or infinite at the very edge
                with unchecked():
                    scores = made.log_prob(values.float().double())
                inside = scores.isfinite().reshape(len(y), -1).all(1)
            if not inside.all():
                raise InputError(
                    f"y at row {int((~inside).nonzero()[0])} is outside the support of "
                    f"{type(made).__name__}, or on its edge: {made.support}."
                )
        return y

    def initial_outputs(self, y: Tensor, outputs: int) -> Tensor | None:
        """The constant that fits best, since the targets keep their own units."""
        if outputs > _MOST_OUTPUTS:
            return None
        some = y[:: 1 + len(y) // 1000].double()

        def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
            def mean(f: Tensor) -> Tensor:
                return -self.log_prob(f.expand(1, len(some), -1), some, f[:0]).mean()

            f = some.new_tensor(values)
            return float(mean(f).nan_to_num(1e300)), differentiate(mean, f)[0].nan_to_num().numpy(
                force=True
            )

        options = {"ftol": 1e-12, "gtol": 1e-9, "maxfun": 200}
        best = optimize.minimize(
            loss, np.zeros(outputs), jac=True, method="L-BFGS-B", options=options
        )
        # A small gain may be a drift to infinity, as that of a class which no row has.
        return y.new_tensor(best.x) if best.fun < loss(np.zeros(outputs))[0] - 3 else None

    def _distribution(self, f: Tensor) -> distributions.Distribution:
        """That of outputs ``(S, N, O)``, with the draws' rows end to end."""
        with unchecked():
            made = self.function(f.reshape(-1, *(self.output_shape or ())))
        if not isinstance(made, distributions.Distribution):
            raise InputTypeError(
                f"it gives a {type(made).__name__}, and not an object from torch.distributions."
            )
        return made


@dataclass(frozen=True)
class OwnLikelihood:
    """Stands in a file for a likelihood that is code: what the fit set, and a fingerprint."""

    name: str
    fields: dict[str, Any]
    targets: int
    fingerprint: Tensor


def stored(likelihood: Likelihood, network: Network, targets: int) -> Any:
    """`likelihood` as a model file can hold it."""
    if storage.is_storable(likelihood):
        return likelihood
    names: list[str] = (
        [f.name for f in dataclasses.fields(likelihood) if f.init]
        if dataclasses.is_dataclass(likelihood)
        else []
    )
    fields = {name: getattr(likelihood, name) for name in names}
    fields = {name: value for name, value in fields.items() if _is_data(value)}
    code = getattr(likelihood, "function", type(likelihood))
    name = getattr(code, "__name__", type(code).__name__)
    return OwnLikelihood(name, fields, targets, _fingerprint(likelihood, network, targets))


def restored(saved: Likelihood | OwnLikelihood, given: Any, network: Network) -> Likelihood:
    """The inverse of `stored`, where the user has `given` the code again."""
    if not isinstance(saved, OwnLikelihood):
        if given is not None:
            raise InputError("The file holds its likelihood, so load needs none.")
        return saved
    if not isinstance(given, Likelihood) and not callable(given):
        raise InputError(
            f"The model was fitted with a likelihood of your own ({saved.name}), which a file "
            "cannot hold. Give it again, as load(..., likelihood=)."
        )
    likelihood: Any = given if isinstance(given, Likelihood) else Custom(given)
    try:
        likelihood = replace(likelihood, **saved.fields) if saved.fields else likelihood
        found = _fingerprint(likelihood, network, saved.targets)
        same = torch.allclose(found, saved.fingerprint, rtol=1e-4, equal_nan=True)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        same = False
    if not same:
        raise InputError(f"This is not the likelihood that was saved ({saved.name}).")
    return likelihood


def _is_data(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return isinstance(value, bool | int | float | str | Tensor) or storage.is_storable(value)


def _fingerprint(likelihood: Likelihood, network: Network, targets: int) -> Tensor:
    """The log density of made-up targets, given made-up outputs."""
    size = math.prod(network.output_shape)
    f = torch.linspace(0.2, 0.8, 3 * size, dtype=torch.float64, device=network.device).view(
        1, 3, -1
    )
    y = f.new_tensor([0, 0.5, 1])[:, None].expand(3, targets)
    return likelihood.log_prob(f, y, likelihood.start(f, y).double())
