import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.linear_model import Lasso

import optgrad as og
from optgrad.testing import assert_matches

_rng = np.random.default_rng(0)
X = _rng.standard_normal((60, 8))
Y = X @ [2, -1, 0, 0, 0.5, 0, 0, 0] + 0.3 * _rng.standard_normal(60)


def fit(optimizer, penalty=lambda w: 0):
    def step(carry, _):
        w, state = carry
        grads = jax.grad(lambda w: jnp.mean((X @ w - Y) ** 2) / 2 + penalty(w))(w)
        updates, state = optimizer.update(grads, state, w)
        return (optax.apply_updates(w, updates), state), None

    return jax.lax.scan(step, (jnp.zeros(8), optimizer.init(jnp.zeros(8))), length=500)[0][0]


def test_ridge_reaches_its_closed_form():
    expected = np.linalg.solve(X.T @ X / 60 + 2 * 0.3 * np.eye(8), X.T @ Y / 60)
    np.testing.assert_allclose(
        fit(og.chain(og.add_l2_penalty(0.3), og.sgd(0.2))), expected, atol=1e-5
    )
    np.testing.assert_allclose(
        fit(og.sgd(0.2), lambda w: 0.3 * og.l2_penalty(w)), expected, atol=1e-5
    )


def test_lasso_reaches_scikit_learns_coefficients_and_exact_zeros():
    expected = Lasso(0.15, fit_intercept=False, tol=1e-12).fit(X, Y).coef_
    actual = fit(og.chain(og.sgd(0.2), og.proximal_l1(0.15, 0.2)))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert (actual == 0).tolist() == (expected == 0).tolist()
    assert (expected == 0).sum() == 5


def test_l2_and_decoupled_decay_agree_under_sgd_and_differ_under_adam():
    penalty, decay = og.add_l2_penalty(0.05), og.add_decayed_weights(0.1)
    assert_matches(og.chain(penalty, og.sgd(0.1)), og.chain(decay, og.constant(0.1)))
    with pytest.raises(AssertionError, match="differ at step 0"):
        assert_matches(og.chain(penalty, og.adam(0.1)), og.adamw(0.1, weight_decay=0.1))


def test_penalties_and_their_masks():
    params = {"w": jnp.array([[0.0, -2.0]]), "b": jnp.array([3 + 4j]), "n": 7}
    assert float(og.l1_penalty(params)) == pytest.approx(7)
    assert og.l2_penalty(params) == 29
    assert og.l2_penalty(params, og.matrices_only) == 4
    assert og.l2_penalty({"in": params, "out": params}, {"in": True, "out": False}) == 29
    assert jax.grad(og.l1_penalty)(params["w"]).tolist() == [[0, -1]]
    stage = og.add_l1_penalty(1.0)
    assert stage.update(0.0, stage.init(0.0), 0.0)[0] == 0
    with pytest.raises(ValueError, match=r"no flag for params\['b'\]"):
        og.l1_penalty(params, {"w": True})


def test_orthogonalize_approaches_the_polar_factor():
    u, _, v = np.linalg.svd(X[:5, :3], full_matrices=False)
    stage = og.orthogonalize((1.5, -0.5, 0), ns_steps=20)
    np.testing.assert_allclose(stage.update(X[:5, :3], stage.init(X))[0], u @ v, atol=1e-5)
