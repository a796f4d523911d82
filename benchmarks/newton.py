"""Time to the optimum of regularized losses, in float64. Run `python -m benchmarks.newton`."""

import functools
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import scipy.optimize
from sklearn.linear_model import LogisticRegression

import optgrad as og
from benchmarks.timing import interleaved, print_header, print_row, seconds

# Every solver must end this near to the lowest loss, as a share of it.
ACCURACY = 1e-10


def make_data(size, examples):
    """Correlated features of uneven scale, as real ones are."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((examples, size)) + rng.standard_normal((examples, 1))
    x *= np.geomspace(0.1, 3, size)
    y = rng.random(examples) < 1 / (1 + np.exp(-x @ rng.standard_normal(size) * 3 / size**0.5))
    return jnp.asarray(x), jnp.asarray(y, float)


def logistic(w, data, strength):
    terms = optax.sigmoid_binary_cross_entropy(data[0] @ w, data[1])
    return terms.mean() + strength * jnp.sum(w**2) / 2


def poisson(w, data, strength):
    log_rates = data[0] @ w[1:] + w[0]
    return jnp.mean(jnp.exp(log_rates) - data[1] * log_rates) + strength * jnp.sum(w**2) / 2


def softmax(w, data, strength):
    logits = data[0] @ w.reshape(data[0].shape[1], -1)
    labels = (2 * data[1] + (data[0][:, -1] > 0) + 4 * (data[0][:, 0] > 0.05)).astype(int)
    terms = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return terms.mean() + strength * jnp.sum(w**2) / 2


def robust(w, data, strength):
    """Regression with a smooth loss that grows linearly, on targets with outliers."""
    errors = data[0] @ w - data[0].mean(1) - 10 * data[1] * (data[0][:, 0] > 0.2)
    return jnp.mean(jnp.sqrt(1 + errors**2)) + strength * jnp.sum(w**2) / 2


def rosenbrock(w, data, strength):
    return 1 + jnp.sum(100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2)


def newton(loss, start, data, strength):
    return og.minimize(loss, start, args=(data, strength)).params


def lbfgs(loss, start, data, strength):
    fn, optimizer = functools.partial(loss, data=data, strength=strength), optax.lbfgs()

    def step(carry):
        w, state = carry
        value, grad = optax.value_and_grad_from_state(fn)(w, state=state)
        updates, state = optimizer.update(grad, state, w, value=value, grad=grad, value_fn=fn)
        return w + updates, state

    def goes_on(carry):
        count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < 10_000) & (optax.tree.norm(grad) > 1e-7))

    return jax.lax.while_loop(goes_on, step, (start, optimizer.init(start)))[0]


def bfgs(loss, start, data, strength):
    solver = optimistix.BFGS(rtol=1e-8, atol=1e-8)
    return optimistix.minimise(
        lambda w, args: loss(w, *args), solver, start, (data, strength), max_steps=10_000
    ).value


@functools.cache
def _derivatives(loss):
    return jax.jit(jax.value_and_grad(loss)), jax.jit(jax.hessian(loss))


def trust_exact(loss, start, data, strength):
    value_and_grad, hessian = _derivatives(loss)
    return scipy.optimize.minimize(
        lambda w: tuple(map(np.asarray, value_and_grad(w, data, strength))),
        np.asarray(start),
        jac=True,
        hess=lambda w: np.asarray(hessian(w, data, strength)),
        method="trust-exact",
        options={"gtol": 1e-7},
    ).x


def scikit_learn(loss, start, data, strength):
    x, y = map(np.asarray, data)
    options = {"solver": "newton-cholesky", "fit_intercept": False, "tol": 1e-8}
    # Its successor, `alpha`, is not in every version that optgrad allows.
    warnings.filterwarnings("ignore", "'C' was deprecated")
    return LogisticRegression(C=1 / (float(strength) * len(y)), **options).fit(x, y).coef_[0]


def compare(name, loss, size, data, strengths=(1e-3,)):
    start, strengths = jnp.zeros(size), np.array(strengths)

    def looped(solver):
        return lambda data, values: np.stack([solver(loss, start, data, each) for each in values])

    def mapped(solver):
        solve = functools.partial(solver, loss, start)
        if len(strengths) == 1:
            return jax.jit(lambda data, values: solve(data, values[0])[None])
        return jax.jit(jax.vmap(solve, (None, 0)))

    began = time.perf_counter()
    ours = mapped(newton).lower(data, strengths).compile()
    compiling = time.perf_counter() - began
    solvers = [ours, looped(trust_exact), mapped(lbfgs), mapped(bfgs)]
    solvers += [looped(scikit_learn)] if loss is logistic else []
    calls = {k: functools.partial(solver, data, strengths) for k, solver in enumerate(solvers)}
    losses = np.array([jax.vmap(loss, (0, None, 0))(f(), data, strengths) for f in calls.values()])
    np.testing.assert_array_less(losses / losses.min(axis=0) - 1, ACCURACY)
    times = interleaved({k: functools.partial(seconds, f) for k, f in calls.items()}, 3)
    ratios = (times[k] / times[0] if k in times else "" for k in range(1, 5))
    print_row(name, f"{1e3 * times[0]:,.1f}", compiling, *ratios)


def others():
    compare("Poisson: 61, 5000", poisson, 61, make_data(60, 5000))
    compare("softmax of 8: 320, 1500", softmax, 320, make_data(40, 1500))
    compare("robust: 250, 700", robust, 250, make_data(250, 700))
    path = np.geomspace(1e-4, 1, 64)
    compare("64-value Poisson path: 46, 800", poisson, 46, make_data(45, 800), path)
    compare("Rosenbrock: 50", rosenbrock, 50, None)


def main():
    peers = "SciPy `trust-exact`", "`optax.lbfgs`", "Optimistix BFGS", "scikit-learn"
    print_header("Newton: speed-up over each peer", "P, examples", "ms", "Compile, s", *peers)
    with jax.enable_x64():
        for size, examples in [(30, 569), (100, 1000), (500, 2000), (2000, 4000)]:
            compare(f"{size}, {examples}", logistic, size, make_data(size, examples))
        for size, examples in [(30, 569), (100, 1000)]:
            data, path = make_data(size, examples), np.geomspace(1e-4, 1, 64)
            compare(f"64-value path: {size}, {examples}", logistic, size, data, path)
        others()


if __name__ == "__main__":
    main()
