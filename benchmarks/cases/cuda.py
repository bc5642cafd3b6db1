"""On a GPU, beside plain PyTorch and NumPyro. The data are synthetic."""

import os
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

import dubiety
from benchmarks import harness
from benchmarks.cases import nuts
from benchmarks.resnet import ResNet18
from dubiety import likelihoods, methods, priors
from dubiety.data import as_data
from dubiety.estimators.networks import dense_network
from dubiety.inference import starts, training
from dubiety.model.build import build_model
from dubiety.model.joint import Model
from dubiety.runtime import randomness
from dubiety.sampling.kernels import adaptation
from dubiety.sampling.kernels.no_u_turn import NoUTurn

CHAINS, LENGTH, DEPTH = 4, 30, 7


def finished(action: Callable[[], object]) -> Callable[[], object]:
    return lambda: (action(), torch.cuda.synchronize())


def table(rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.randn(rows, 8, generator=randomness.seeded(0))
    return x, (x[:, 0] * x[:, 1]).tanh() + x[:, 2].abs() + 0.3 * x[:, 7].mul(1e3).sin()


def numpyro(model: Model, start: torch.Tensor) -> float:
    """Seconds for each leapfrog step of all the chains, vectorised, in the faster layout."""
    import jax
    from numpyro.infer import NUTS

    found = []
    for rows_last in (False, True):
        kernel = NUTS(potential_fn=nuts.potential(model, rows_last), max_tree_depth=DEPTH)
        keys = jax.random.split(jax.random.PRNGKey(0), CHAINS)
        first = kernel.init(keys, LENGTH, jax.numpy.asarray(start.numpy(force=True)))

        def step(state: object, _: None, kernel: NUTS = kernel) -> tuple[object, object]:
            state = kernel.sample(state, (), {})
            return state, state.num_steps.max()

        chain = jax.jit(lambda s, step=step: jax.lax.scan(step, s, length=2 * LENGTH)[1].sum())
        compiled = chain.lower(first).compile()
        steps, seconds = harness.timed(lambda: int(compiled(first)))  # noqa: B023
        found.append(seconds / steps)
    return min(found)


def sampling(rows: int) -> None:
    net, (x, y) = dense_network([8, nuts.HIDDEN, 1], "relu"), table(rows)
    build = partial(
        build_model,
        data=as_data((x, y), 0),
        likelihood=likelihoods.Gaussian(),
        prior=priors.Hierarchical(),
    )
    host, model = build(net), build(net.cuda())
    generator, kernel, counted = randomness.seeded(0, "cuda"), NoUTurn(0.8, 2**DEPTH), []
    start = training.warm_start(
        model, starts.dispersed(model, CHAINS, generator), training.Plan(400, 256), generator, abs
    )

    def counting(*arguments: object) -> object:
        point, record = kernel(*arguments)
        counted.append(record.steps)
        return point, record

    counting.acceptance = kernel.acceptance
    settings = {"warmup": LENGTH, "draws": LENGTH, "thinning": 1, "advance": abs}
    ours = finished(
        lambda: adaptation.sample(counting, model, start, generator=generator, **settings)
    )
    ours()
    counted.clear()
    seconds = harness.timed(ours)[1] / sum(counted)
    harness.row([f"NUTS step, {rows:,} rows", 1e3 * seconds, "NumPyro", 1e3 * numpyro(host, start)])

    x, y = x.cuda(), y.cuda()
    stacks = [p.detach().repeat(CHAINS, *[1] * p.ndim).requires_grad_() for p in net.parameters()]

    @torch.enable_grad()
    def plain() -> None:
        w1, b1, w2, b2 = stacks
        hidden = torch.baddbmm(b1[:, None], x.expand(CHAINS, -1, -1), w1.mT).relu()
        torch.autograd.grad(
            (torch.baddbmm(b2[:, None], hidden, w2.mT)[..., 0] - y).square().sum(), stacks
        )

    runs = {"ours": partial(model.gradient, start), "plain": plain}
    times = harness.race(
        {k: finished(lambda f=f: [f() for _ in range(100)]) for k, f in runs.items()}
    )
    harness.row([f"Gradient, {rows:,} rows", 10 * times["ours"], "PyTorch", 10 * times["plain"]])


def resnet() -> None:
    net, x = ResNet18(10).cuda().eval(), torch.randn(2048, 3, 128, 128, device="cuda")
    y, options = torch.randint(10, (2048,), device="cuda"), {"pretrained": True}
    fit = partial(dubiety.fit, net, (x, y), "categorical", **options)
    posterior = fit(method="laplace", parameters="last_layer")
    trained = ResNet18(10).cuda().eval()
    adam = torch.optim.Adam(trained.parameters(), 1e-5, fused=True)

    @torch.enable_grad()
    def epochs(count: int) -> None:
        for rows in torch.arange(count * len(x), device="cuda").remainder(len(x)).split(128):
            adam.zero_grad()
            functional.cross_entropy(trained(x[rows]), y[rows]).backward()
            adam.step()

    vi = lambda count: fit(method=methods.VI(epochs=count, batch_size=128))  # noqa: E731
    runs = {
        "forward": lambda: [net(part) for part in x.split(256)],
        "predict": lambda: posterior.predict(x).probs,
        "fit": lambda: fit(method="laplace", parameters="last_layer"),
        "plain": partial(epochs, 4),
        "long": partial(vi, 5),
        "short": partial(vi, 1),
    }
    ms = {k: 1e3 * t for k, t in harness.race({k: finished(f) for k, f in runs.items()}, 2).items()}
    harness.row(["ResNet-18, last-layer Laplace fit", ms["fit"], "a forward pass", ms["forward"]])
    harness.row(["Its prediction", ms["predict"], "a forward pass", ms["forward"]])
    harness.row(
        ["ResNet-18, VI step", (ms["long"] - ms["short"]) / 64, "an Adam step", ms["plain"] / 64]
    )


@torch.no_grad()
def run(options: harness.Options) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    print(torch.cuda.get_device_name(), "with torch", torch.__version__, "\n")
    harness.header("task", "ms", "beside", "ms")
    for rows in (1000, 100_000):
        sampling(rows)
    for rows in (1000, 100_000):
        x, y = (part.numpy() for part in table(rows))
        seconds = harness.timed(partial(dubiety.BayesianRegressor(device="cuda").fit, x, y))[1]
        harness.row([f"The default estimator, {rows:,} rows", 1e3 * seconds, "", ""])
    resnet()
