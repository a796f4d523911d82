"""Time to the optimum of L2 logistic regression, in float64. Run `python -m benchmarks.newton`."""

import functools
import time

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


def loss(w, data, strength):
    terms = optax.sigmoid_binary_cross_entropy(data[0] @ w, data[1])
    return terms.mean() + strength * jnp.sum(w**2) / 2


def zeros(data):
    return jnp.zeros(data[0].shape[1])


def newton(data, strength):
    return og.minimize(loss, zeros(data), args=(data, strength)).params


def lbfgs(data, strength):
    fn, optimizer = functools.partial(loss, data=data, strength=strength), optax.lbfgs()

    def step(carry):
        w, state = carry
        value, grad = optax.value_and_grad_from_state(fn)(w, state=state)
        updates, state = optimizer.update(grad, state, w, value=value, grad=grad, value_fn=fn)
        return w + updates, state

    def goes_on(carry):
        count, grad = (optax.tree.get(carry[1], name) for name in ("count", "grad"))
        return (count == 0) | ((count < 10_000) & (optax.tree.norm(grad) > 1e-7))

    return jax.lax.while_loop(goes_on, step, (zeros(data), optimizer.init(zeros(data))))[0]


def bfgs(data, strength):
    solver = optimistix.BFGS(rtol=1e-8, atol=1e-8)
    return optimistix.minimise(
        lambda w, args: loss(w, *args), solver, zeros(data), (data, strength), max_steps=10_000
    ).value


_value_and_grad, _hessian = jax.jit(jax.value_and_grad(loss)), jax.jit(jax.hessian(loss))


def trust_exact(data, strength):
    return scipy.optimize.minimize(
        lambda w: tuple(map(np.asarray, _value_and_grad(w, data, strength))),
        np.asarray(zeros(data)),
        jac=True,
        hess=lambda w: np.asarray(_hessian(w, data, strength)),
        method="trust-exact",
        options={"gtol": 1e-7},
    ).x


def scikit_learn(data, strength):
    x, y = map(np.asarray, data)
    options = {"solver": "newton-cholesky", "fit_intercept": False, "tol": 1e-8}
    return LogisticRegression(C=1 / (float(strength) * len(y)), **options).fit(x, y).coef_[0]


def compare(name, data, strengths):
    def looped(solver):
        return lambda data, strengths: np.stack([solver(data, each) for each in strengths])

    def mapped(solver):
        if len(strengths) == 1:
            return jax.jit(lambda data, strengths: solver(data, strengths[0])[None])
        return jax.jit(jax.vmap(solver, (None, 0)))

    start = time.perf_counter()
    ours = mapped(newton).lower(data, strengths).compile()
    compiling = time.perf_counter() - start
    solvers = [ours, looped(trust_exact), mapped(lbfgs), mapped(bfgs), looped(scikit_learn)]
    calls = {k: functools.partial(solver, data, strengths) for k, solver in enumerate(solvers)}
    losses = np.array([jax.vmap(loss, (0, None, 0))(f(), data, strengths) for f in calls.values()])
    np.testing.assert_array_less(losses / losses.min(axis=0) - 1, ACCURACY)
    times = interleaved({k: functools.partial(seconds, f) for k, f in calls.items()}, 3)
    print_row(
        name, f"{1e3 * times[0]:,.1f}", compiling, *(times[k] / times[0] for k in range(1, 5))
    )


def main():
    peers = "SciPy `trust-exact`", "`optax.lbfgs`", "Optimistix BFGS", "scikit-learn"
    print_header("Newton: speed-up over each peer", "P, examples", "ms", "Compile, s", *peers)
    with jax.enable_x64():
        for size, examples in [(30, 569), (100, 1000), (500, 2000), (2000, 4000)]:
            compare(f"{size}, {examples}", make_data(size, examples), np.array([1e-3]))
        for size, examples in [(30, 569), (100, 1000)]:
            path = np.geomspace(1e-4, 1, 64)
            compare(f"64-value path: {size}, {examples}", make_data(size, examples), path)


if __name__ == "__main__":
    main()
