"""Draws the pictures of docs/gallery.md, and prints the figures that it quotes.

    python examples/gallery.py DATA [PICTURE ...]

DATA holds toy/snelson.csv and toy/mackay_robot_arm.csv, each with a header row.
"""

import argparse
import warnings
from dataclasses import replace
from io import BytesIO
from pathlib import Path

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image
from scipy import stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from torch import Tensor, nn

import dubiety
from dubiety import Predictive, likelihoods, metrics, plots, priors
from dubiety.methods import HMC, SGLD, VI, Ensemble
from dubiety.plots import BLUE, GREY, ORANGE
from dubiety.sampling.diagnostics import SamplingWarning

INK = "#1c2430"
METHODS = (
    *("hmc", "nuts", "mala", "mclmc", "sghmc", "sgld", "nngp", "laplace"),
    *("ensemble", "map", "vi", "bbb", "alpha", "ivon", "pbp", "dropout"),
)


def table(path: Path) -> Tensor:
    return torch.tensor(np.loadtxt(path, delimiter=",", skiprows=1), dtype=torch.float32)


def network(inputs: int, width: int, activation: nn.Module, outputs: int = 1) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), activation, nn.Linear(width, outputs))


def column(start: float, stop: float, count: int = 201) -> Tensor:
    return torch.linspace(start, stop, count)[:, None]


def panel(ax: Axes, title: str = "", across: str = "", up: str = "") -> None:
    """Give `ax` the gallery's look, with no legend of its own."""
    if legend := ax.get_legend():
        legend.remove()
    ax.set_title(title, loc="left", size=11)
    ax.set(xlabel=across, ylabel=up)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color("#c5ccd4")
    ax.tick_params(length=0, pad=5, labelsize="small")
    ax.grid(False)


def dots(ax: Axes, x: Tensor, y: Tensor, size: float = 3) -> None:
    ax.plot(x, y, "o", color=INK, markersize=size, markeredgewidth=0, label="Data")


def key(figure: Figure, ax: Axes) -> Figure:
    """Put the legend of `ax` under the whole figure."""
    handles, labels = ax.get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=4, frameon=False)
    return figure


def readme(_: Path) -> Figure:
    """The default regressor, on a few rows with a gap."""
    x = torch.cat([-4 + 2.8 * torch.rand(60, 1), 1.2 + 2.8 * torch.rand(60, 1)])
    y, grid = (1.5 * x).sin() + 0.2 * torch.randn_like(x), column(-5.5, 5.5, 401)
    model = dubiety.BayesianRegressor(random_state=0).fit(x.numpy(), y[:, 0].numpy())
    figure = Figure((12, 3.4), layout="constrained")
    ax = plots.band(model.predict_dist(grid.numpy()), grid, figure.subplots())
    dots(ax, x, y, 4)
    ax.margins(0, 0.03)
    panel(ax)
    ax.set_axis_off()
    return key(figure, ax)


def quantiles(predictive: Predictive) -> Tensor:
    return predictive.quantile((torch.arange(20) + 0.5) / 20)


def snelson(data: Path) -> Figure:
    """Every method's defaults beside a long run of HMC."""
    x, y = table(data / "toy" / "snelson.csv").split(1, 1)
    net, grid = network(1, 50, nn.ReLU()), column(-2, 8, 101)
    among = ((x.min() <= grid) & (grid <= x.max()))[:, 0]

    def distances(ours: Tensor, theirs: Tensor) -> str:
        """The 1-Wasserstein distance, from `quantiles`, averaged over two parts of the grid."""
        gaps = (ours - theirs).abs()
        return f"{gaps[:, among].mean():.3f} among, {gaps[:, ~among].mean():.2f} beyond"

    long = HMC(chains=8, warmup=150, draws=600, max_steps=1536)
    reference = dubiety.fit(net, (x, y), "gaussian", method=long)
    halves = (replace(reference, states=h).predict(grid) for h in reference.states.chunk(2, 1))
    print(reference.diagnostics)
    print("half its chains from the rest:", distances(*map(quantiles, halves)))
    exact = reference.predict(grid)
    truth, (lower, upper) = quantiles(exact), exact.interval(0.9)
    figure = Figure((10.5, 12.5), layout="constrained")
    spacing = {"wspace": 0.07, "hspace": 0.06}
    axes = list(figure.subplots(6, 3, sharex=True, sharey=True, gridspec_kw=spacing).flat)
    while len(axes) > len(METHODS) + 1:
        axes.pop().remove()
    for ax, name in zip(axes, ["Long HMC", *METHODS], strict=True):
        predictive, text = exact, "the reference"
        if name in METHODS:
            posterior = dubiety.fit(net, (x, y), "gaussian", method=name)
            predictive = posterior.predict(grid)
            text = distances(quantiles(predictive), truth)
            print(f"{name:<9}{text}; noise {predictive.aleatoric_std.mean():.2f}")
        plots.band(predictive, grid, ax)
        ax.plot(grid, lower, color=ORANGE, linewidth=0.9, label="The reference's 90% interval")
        ax.plot(grid, upper, color=ORANGE, linewidth=0.9)
        dots(ax, x, y, 1.8)
        panel(ax, name)
        ax.set_title(text, loc="right", size=9, color="#4a5563")
        ax.set(xlim=(-2, 8), ylim=(-3.5, 4.5), xticks=[0, 3, 6], yticks=[-2, 0, 2, 4])
    return key(figure, axes[0])


class Step(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.sign()


def widths(_: Path) -> Figure:
    """Functions drawn from the prior, as the hidden layer widens."""
    kinds = {
        "tanh units,\nfinite variance": (nn.Tanh(), priors.StudentT(30, 2.0)),
        "step units,\nfinite variance": (Step(), priors.StudentT(30)),
        "step units,\nCauchy": (Step(), priors.Cauchy()),
    }
    figure, grid = Figure((10, 5.6), layout="constrained"), column(-2, 2, 500)
    rows = figure.subplots(3, 4, sharex=True, sharey="row")
    for axes, (name, (activation, prior)) in zip(rows, kinds.items(), strict=True):
        for ax, width in zip(axes, (3, 30, 300, 3000), strict=True):
            functions = dubiety.sample_prior(network(1, width, activation), grid, prior, 3)
            for f, colour in zip(functions, (BLUE, ORANGE, GREY), strict=True):
                ax.plot(grid, f - f.mean(), color=colour, linewidth=1.2)
            panel(ax, f"{width:,} units" * (axes[0] is rows[0, 0]), up=name * (ax is axes[0]))
            ax.set(xticks=[-2, 0, 2])
    return figure


def evidence(data: Path) -> Figure:
    """Laplace's evidence, which sees only the training rows, against the error on others."""
    rows = table(data / "toy" / "mackay_robot_arm.csv")
    train, (x, y) = (part.split(2, 1) for part in rows.split([200, 400]))
    found = []
    for width in (2, 3, 4, 5, 6, 8, 12, 16, 24):
        for seed in range(2):
            net = network(2, width, nn.Tanh(), 2)
            posterior = dubiety.fit(net, train, "gaussian", method="laplace", seed=seed)
            found.append([width, posterior.log_evidence, metrics.rmse(posterior.predict(x), y)])
            print("{:2} units: log evidence {:.1f}, test RMSE {:.4f}".format(*found[-1]))
    sizes, log_evidence, error = np.transpose(found)
    print(f"Spearman's correlation: {stats.spearmanr(log_evidence, error).statistic:.2f}")
    figure = Figure((10, 3.2), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    for ax, values, name in ((left, log_evidence, "Log evidence"), (middle, error, "Test RMSE")):
        ax.semilogx(sizes, values, "o", color=BLUE, alpha=0.7)
        ax.set_xticks([2, 4, 8, 16], ["2", "4", "8", "16"])
        panel(ax, across="Hidden units", up=name)
    right.plot(log_evidence, error, "o", color=BLUE, alpha=0.7)
    panel(right, across="Log evidence", up="Test RMSE")
    for ax in (middle, right):
        ax.set_yscale("log")
        ax.set_yticks([0.05, 0.1, 0.2, 0.4], ["0.05", "0.1", "0.2", "0.4"])
    for ax in (left, middle, right):
        ax.minorticks_off()
    return figure


def covariance(_: Path) -> Figure:
    """A line through rows far from the origin, whose slope and intercept are correlated."""
    x, grid, noise = column(2, 4, 12), column(-1, 7), 0.4
    y = 0.5 * x + noise * torch.randn_like(x)
    design, at = (torch.cat([part, torch.ones_like(part)], 1) for part in (x, grid))
    exact = (design.T @ design / noise**2 + torch.eye(2)).inverse()
    mean, reach = exact @ design.T @ y / noise**2, 1.645 * ((at @ exact) * at).sum(1, True).sqrt()
    print(f"exact: correlation {exact[0, 1] / exact.diag().prod().sqrt():.2f}", exact.diag().sqrt())
    angles = torch.linspace(0, 2 * torch.pi, 100)
    circle = stats.chi(2).ppf(0.9) * torch.stack([angles.cos(), angles.sin()])
    ellipse = mean + torch.linalg.cholesky(exact) @ circle
    figure = Figure((10, 5.6), layout="constrained")
    columns = figure.subplots(2, 2, sharex="row", sharey="row").T
    model = {"likelihood": likelihoods.Gaussian(noise), "prior": priors.Normal(1.0)}
    for (top, bottom), kind in zip(columns, ("diagonal", "full"), strict=True):
        posterior = dubiety.fit(nn.Linear(1, 1), (x, y), method=VI(kind), **model)
        slope, intercept = (draws.flatten() for draws in posterior.sample_weights(20_000).values())
        print(f"{kind}: stds {slope.std():.3f}, {intercept.std():.3f}; ELBO {posterior.elbo:.2f}")
        top.plot(slope[:600], intercept[:600], "o", color=BLUE, markersize=2.5, markeredgewidth=0)
        top.plot(*ellipse, color=ORANGE, linewidth=1.2)
        panel(top, f'VI(covariance="{kind}")', "Slope", "Intercept" * (kind == "diagonal"))
        plots.band(posterior.predict(grid), grid, bottom)
        bottom.plot(grid, at @ mean - reach, color=ORANGE, linewidth=1.2, label="Exact")
        bottom.plot(grid, at @ mean + reach, color=ORANGE, linewidth=1.2)
        dots(bottom, x, y, 4)
        panel(bottom, across="x", up="y" * (kind == "diagonal"))
    return key(figure, bottom)


def sgld(_: Path) -> Figure:
    """Fitted to ``y = x``, ``a * b * x`` has two modes. Two schedules share a first step."""
    net, first = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)), 0.04
    x, a, b = column(-1, 1, 20), torch.linspace(-4, 4, 401), column(-4, 4, 401)
    energy = (1 - a * b) ** 2 * x.square().sum() + a**2 + b**2
    density = (-energy / 2).logsumexp(0).softmax(0) / (a[1] - a[0])
    options = {"chains": 40, "warmup": 1, "epochs": 12_000, "batch_size": 10, "draws": 600}
    schedules = {
        "A step that decays": SGLD.welling_teh(first, 1, 0.55, **options),
        "A step that restarts": SGLD(step_size=first, preconditioned=False, cycles=200, **options),
    }
    figure = Figure((10, 4.8), layout="constrained")
    rows = figure.subplots(2, 2, sharex="col", sharey=True, width_ratios=(4, 1))
    model = {"likelihood": likelihoods.Gaussian(1.0), "prior": priors.Normal(1.0)}
    for (trace, counts), (name, method) in zip(rows, schedules.items(), strict=True):
        draws = dubiety.fit(net, (x, x), method=method, **model).states[..., 0]
        both = ((draws > 0).double().mean(0) - 0.5).abs() < 0.4
        print(f"{name}: {both.sum()} of {len(both)} chains spend a tenth or more in each mode")
        typical = draws[:, (draws > 0).diff(dim=0).sum(0).median(0).indices]  # in its crossings
        trace.plot(typical, color=BLUE, linewidth=0.8)
        panel(trace, name, "Draw" * (trace is rows[1, 0]), "Weight a")
        bins, style = np.linspace(-4, 4, 33), {"orientation": "horizontal", "color": BLUE}
        counts.hist(typical.numpy(), bins, density=True, label="One chain's draws", **style)
        counts.plot(density, a, color=ORANGE, label="Exact posterior")
        panel(counts, across="Density" * (trace is rows[1, 0]))
    return key(figure, counts)


class Radial(nn.Module):
    """Fixed bumps of width 0.5 on [-6, 6], under a linear layer."""

    def __init__(self) -> None:
        super().__init__()
        self.out = nn.Linear(25, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.out((-2 * (x - torch.linspace(-6, 6, 25)) ** 2).exp())


def radial(_: Path) -> Figure:
    """Ensembles of RBF networks, and the process that has such bumps everywhere."""
    x, grid = 6 * torch.rand(60, 1) - 3, column(-10, 10, 401)
    y, functions = x.sin() + 0.1 * torch.randn_like(x), {}
    model = {"likelihood": likelihoods.Gaussian(0.1), "prior": priors.Normal(0.5)}
    for name, anchored in (("Plain ensemble", False), ("Anchored ensemble", True)):
        posterior = dubiety.fit(Radial(), (x, y), method=Ensemble(anchored=anchored), **model)
        functions[name] = posterior.sample_functions(grid, 10)[..., 0].T
    kernel = 0.25 * np.pi**0.5 * kernels.RBF(0.5**0.5)
    process = GaussianProcessRegressor(kernel, alpha=0.01, optimizer=None).fit(x.double(), y[:, 0])
    functions["Gaussian process"] = process.sample_y(grid.double(), 10)
    figure = Figure((10, 5.4), layout="constrained")
    axes = figure.subplots(3, sharex=True, sharey=True)
    for ax, (name, f) in zip(axes, functions.items(), strict=True):
        if ax is not axes[-1]:
            ax.axvspan(-6, 6, color="#f1f3f6", linewidth=0, label="Where the network has bumps")
        ax.plot(grid, f, color=BLUE, linewidth=0.8)[0].set_label("Ten members, or draws")
        dots(ax, x, y)
        panel(ax, name)
        ax.set(xlim=(-10, 10), xticks=range(-9, 10, 3))
    return key(figure, axes[0])


PICTURES = {f.__name__: f for f in (readme, snelson, widths, evidence, covariance, sgld, radial)}


def main() -> None:
    parser = argparse.ArgumentParser(description="Draw the gallery.")
    parser.add_argument("data", type=Path, help="the folder that holds toy/")
    parser.add_argument("pictures", nargs="*", help=f"any of {', '.join(PICTURES)}; all by default")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "gallery")
    options = parser.parse_args()
    if unknown := set(options.pictures) - set(PICTURES):
        parser.error(f"there is no picture called {unknown.pop()}")
    options.out.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", SamplingWarning)  # the pictures show what those runs got wrong
    for name in options.pictures or PICTURES:
        print(f"\n{name}")
        torch.manual_seed(0)
        figure, drawn = PICTURES[name](options.data), BytesIO()
        figure.savefig(drawn, dpi=110, bbox_inches="tight")
        # A palette makes the file a third of the size.
        image = Image.open(drawn).convert("RGB").quantize(48)
        image.save(options.out / f"{name}.png", optimize=True)


if __name__ == "__main__":
    main()
