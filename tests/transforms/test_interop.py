"""Our stages with the real Optax, Flax, Equinox and Orbax."""

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import optgrad as og
from optgrad.testing import assert_matches
from tests.toys import output_of, start_python


def labels(params):
    return jax.tree.map(lambda x: "big" if x.ndim > 1 else "small", params)


WRAPPERS = {
    "chain": lambda lib, rate: optax.chain(
        optax.clip(1.0), lib.scale_by_adam(), lib.scale_by_learning_rate(rate)
    ),
    "partition": lambda lib, rate: optax.partition(
        {"big": lib.adamw(rate), "small": lib.sgd(rate, 0.9)}, labels
    ),
    "MultiSteps": lambda lib, rate: optax.MultiSteps(lib.adamw(rate), 3).gradient_transformation(),
    "apply_if_finite": lambda lib, rate: optax.apply_if_finite(lib.adamw(rate), 3),
    "inject_hyperparams": lambda lib, rate: optax.inject_hyperparams(lib.adamw)(rate, b2=0.9),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_inside_optax_wrappers(name):
    ours = WRAPPERS[name](og, og.cosine_decay(0.1, 40))
    assert_matches(ours, WRAPPERS[name](optax, optax.cosine_decay_schedule(0.1, 40)), steps=30)


def test_apply_if_finite_skips_a_bad_step_in_bfloat16():
    optimizer, w = optax.apply_if_finite(og.adamw(0.1), 3), jnp.ones(2, jnp.bfloat16)
    updates, state = optimizer.update(w * jnp.nan, optimizer.init(w), w)
    assert not updates.any()
    chex.assert_trees_all_equal(state.inner_state, optimizer.init(w).inner_state)


def linen_step(optimizer, mask):
    params = nn.Dense(2, bias_init=nn.initializers.ones).init(jax.random.key(0), jnp.ones(3))[
        "params"
    ]
    state = TrainState.create(apply_fn=None, params=params, tx=optimizer(mask(params)))
    new = jax.jit(lambda s: s.apply_gradients(grads=optax.tree.zeros_like(params)))(state).params
    return new["kernel"] / params["kernel"], new["bias"] / params["bias"]


def nnx_step(optimizer, mask):
    model = nnx.Linear(3, 2, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    kernel, params = model.kernel[...], nnx.state(model, nnx.Param)
    wrapped = nnx.Optimizer(model, optimizer(mask(params)), wrt=nnx.Param)
    nnx.jit(lambda o, m: o.update(m, nnx.grad(lambda m: 0 * m(jnp.ones(3)).sum())(m)))(
        wrapped, model
    )
    return model.kernel[...] / kernel, model.bias[...]


def equinox_step(optimizer, mask):
    model = eqx.nn.MLP(3, 2, 2, 1, key=jax.random.key(0))
    params = eqx.filter(model, eqx.is_array)
    optimizer = optimizer(mask(params))
    grads = eqx.filter_grad(lambda m: 0 * m(jnp.ones(3)).sum())(model)
    updates, _ = eqx.filter_jit(optimizer.update)(grads, optimizer.init(params), model)
    new, old = eqx.apply_updates(model, updates).layers[0], model.layers[0]
    return new.weight / old.weight, new.bias / old.bias


@pytest.mark.parametrize("step", [linen_step, nnx_step, equinox_step])
@pytest.mark.parametrize(
    "mask", [lambda _: og.matrices_only, og.matrices_only], ids=["function", "tree"]
)
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_only_matrices_decay_in_each_module_library(step, mask, name):
    def optimizer(mask):
        keyword = {"mask" if name == "adamw" else "weight_decay_mask": mask}
        return getattr(og, name)(og.constant(0.5), weight_decay=0.2, **keyword)

    weight, bias = step(optimizer, mask)
    np.testing.assert_allclose(weight, 0.9, rtol=1e-6)
    np.testing.assert_array_equal(bias, 1)


def test_an_orbax_round_trip_continues_exactly(tmp_path):
    optimizer = og.muon(og.warmup_cosine(0.1, 2, 10))
    params = {"w": jnp.arange(6.0).reshape(2, 3), "b": jnp.ones(2)}
    update = jax.jit(optimizer.update)
    _, state = update(params, optimizer.init(params), params)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state", optimizer.init(params))
    chex.assert_trees_all_equal(update(params, restored, params), update(params, state, params))


def test_state_follows_the_parameters_sharding():
    code = """
import jax, jax.numpy as jnp, numpy as np, optgrad as og
for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
    mesh = jax.make_mesh((4,), ("x",), (kind,))
    w = jax.device_put(jnp.full((8, 4), jnp.inf), jax.NamedSharding(mesh, jax.P("x")))
    for optimizer in (og.amsgrad(0.1), og.adagrad(0.1), og.lion(0.1, mu_dtype=jnp.bfloat16)):
        states = [optimizer.init(w), jax.jit(optimizer.init)(w)]
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(states))
        for leaf in jax.tree.leaves([states, jax.jit(optimizer.update)(w, states[1], w)]):
            if leaf.ndim:
                print(leaf.sharding.is_equivalent_to(w.sharding, 2))
"""
    process = start_python(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")
    assert set(output_of(process).split()) == {"True"}
