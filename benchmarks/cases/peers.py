"""Fit and predict with the default and the quick effort, beside NumPyro's NUTS and NGBoost."""

from functools import partial

import numpy as np
from scipy import special, stats

from benchmarks import harness, uci
from dubiety import BayesianRegressor


def ours(split: uci.Split, effort: str = "default") -> np.ndarray:
    model = BayesianRegressor(effort=effort).fit(split.x, split.y)
    return model.predict_dist(split.x_test).log_prob(split.y_test).numpy()


def ngboost(split: uci.Split) -> np.ndarray:
    from ngboost import NGBRegressor

    model = NGBRegressor(verbose=False, random_state=0).fit(split.x, split.y)
    return model.pred_dist(split.x_test).logpdf(split.y_test)


def nuts(split: uci.Split) -> np.ndarray:
    """Hidden layers 50-50, a prior scaled by fan-in, one chain of 150 + 150 draws."""
    import jax
    import numpyro
    from numpyro import distributions, infer

    (x, y, x_test, y_test), scale = split.standardised()
    shapes = [(50, x.shape[1]), (50, 50), (1, 50)]

    def mean(weights: dict[str, jax.Array], h: jax.Array) -> jax.Array:
        for i, (_, fan_in) in enumerate(shapes):  # rows last, the faster layout for XLA
            h = weights[f"w{i}"] @ (jax.nn.relu(h) if i else h) / fan_in**0.5 + weights[f"b{i}"]
        return h[0]

    def model() -> None:
        weights = {
            name: numpyro.sample(name, distributions.Normal().expand(size).to_event())
            for i, shape in enumerate(shapes)
            for name, size in ((f"w{i}", shape), (f"b{i}", (shape[0], 1)))
        }
        noise = numpyro.sample("noise", distributions.HalfNormal())
        numpyro.sample("y", distributions.Normal(mean(weights, x.T), noise), obs=y)

    chain = infer.MCMC(infer.NUTS(model), num_warmup=150, num_samples=150, progress_bar=False)
    chain.run(jax.random.key(0))
    draws = chain.get_samples()
    means = jax.vmap(lambda weights: mean(weights, x_test.T))(draws)
    each = stats.norm.logpdf(y_test, means, draws["noise"][:, None])
    return special.logsumexp(each, 0) - np.log(len(each) * scale)


def run(options: harness.Options) -> None:
    quick = partial(ours, effort="quick")
    contestants = {"dubiety": ours, "quick": quick, "nuts": nuts, "ngboost": ngboost}
    BayesianRegressor(effort="quick").fit(np.eye(9), np.arange(9))  # loads the compiled kernel
    harness.header("set", "method", "log-likelihood", "seconds")
    for name in options.sets or ["concrete"]:
        splits = list(uci.splits(options.data, name, options.splits or 3))
        for method in options.methods or contestants:
            results = [harness.timed(lambda m=method, s=s: contestants[m](s)) for s in splits]
            score = np.mean([densities.mean() for densities, _ in results])
            harness.row([name, method, f"{score:.2f}", np.mean([time for _, time in results])])
