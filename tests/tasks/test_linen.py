"""Linen idioms, each against the calls that its author would write."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optgrad as og
from tests.tasks.loops import (
    EVALUATION_KEY,
    INIT_KEY,
    TRAIN,
    VALIDATION,
    assert_close,
    check_against_loop,
    run,
    trace,
)

# The default, a truncated normal, takes most of the time to compile a model this small.
Dense = functools.partial(nn.Dense, kernel_init=nn.initializers.uniform(0.5))


def compact(body, **fields):
    """A module class with `body` as its `__call__`, and fields with these defaults."""
    members = {"__call__": nn.compact(body), "__annotations__": dict.fromkeys(fields, Any)}
    return type("Model", (nn.Module,), members | fields)


def task_of(module, inputs=lambda x: x):
    train, validation = ((inputs(x), y) for x, y in (TRAIN, VALIDATION))
    return og.tasks.from_linen(module, train, validation=validation)


def check(module, init, train, evaluate, inputs=lambda x: x):
    """`init(x)` gives the variables to keep; the others take them, as `module.apply` does."""

    def split():
        state = dict(init(TRAIN[0][:1]))
        return state.pop("params"), state

    def step(params, state, x, key):
        logits, updated = train({"params": params, **state}, x, key)
        return logits, state | updated

    variables, (params, state) = check_against_loop(
        task_of(module, inputs), split, step, lambda p, s, x: evaluate({"params": p, **s}, x)
    )
    assert_close(variables, {"params": params, **state})
    return variables


def check_by_argument(module, streams=("dropout",), mutable=(), needed=(), init_mode=False):
    """For a module that is called as `(x, train)`."""

    def rngs(names, key):
        keys = jax.random.split(key, len(names)) if len(names) > 1 else [key]
        return dict(zip(sorted(names), keys, strict=False))

    def init(x):
        variables = module.init(rngs(streams, INIT_KEY) | {"params": INIT_KEY}, x, init_mode)
        return {name: variables[name] for name in ("params", *mutable)}

    return check(
        module,
        init,
        lambda v, x, key: module.apply(v, x, True, rngs=rngs(streams, key), mutable=mutable),
        lambda v, x: module.apply(v, x, False, rngs=rngs(needed, EVALUATION_KEY)),
    )


def check_by_field(module, training, evaluation):
    """For a module that is built once for each mode."""
    return check(
        module,
        lambda x: evaluation.init(INIT_KEY, x),
        lambda v, x, key: training.apply(v, x, rngs={"dropout": key}, mutable=["batch_stats"]),
        evaluation.apply,
    )


def norm_and_drop(x, train):
    x = nn.BatchNorm(not train, momentum=0.5)(x)
    return Dense(2)(nn.Dropout(0.5, deterministic=not train)(x))


def test_the_mode_is_read_from_streams_and_mutable_collections():
    def body(self, x):
        x = nn.BatchNorm(not self.is_mutable_collection("batch_stats"), momentum=0.5)(x)
        return Dense(2)(nn.Dropout(0.5, deterministic=not self.has_rng("dropout"))(x))

    module = compact(body)()
    check_by_field(module, module, module)


def test_lifted_transforms_split_their_streams():
    def row(self, x, train):
        return nn.Dropout(0.5, deterministic=not train)(Dense(3)(x))

    def layer(self, x, train):
        return nn.Dropout(0.3, deterministic=not train, rng_collection="depth")(x) + x, None

    def body(self, x, train):
        rows = nn.vmap(
            compact(row), {"params": None}, {"params": False, "dropout": True}, in_axes=(0, None)
        )
        layers = nn.scan(
            nn.remat(compact(layer), static_argnums=(2,)),
            split_rngs={"params": False, "depth": True},
            in_axes=nn.broadcast,
            length=2,
        )
        return Dense(2)(layers()(rows()(x, train), train)[0])

    check_by_argument(compact(body)(), streams=("depth", "dropout"))


def test_a_stream_that_evaluation_needs_is_given_and_an_optional_one_is_not():
    def body(self, x, train):
        x = Dense(3)(x) + jax.random.uniform(self.make_rng("latent"), x.shape)
        if self.has_rng("noise"):
            x *= jax.random.uniform(self.make_rng("noise"), x.shape)
        return Dense(2)(x)

    check_by_argument(compact(body)(), streams=("latent", "noise"), needed=("latent",))


def test_state_is_carried_and_what_is_only_recorded_is_dropped():
    def body(self, x, train):
        calls = self.variable("counters", "calls", lambda: jnp.zeros(()))
        if self.is_mutable_collection("counters") and not self.is_initializing():
            calls.value += 1
        x = nn.SpectralNorm(Dense(3))(x, update_stats=train)
        self.sow("intermediates", "hidden", x)
        self.sow("losses", "size", x.sum())
        self.sow("latest", "hidden", x, reduce_fn=lambda old, new: new)
        self.sow("totals", "size", 1.0, reduce_fn=jnp.add, init_fn=lambda: 0.0)
        return Dense(2)(self.perturb("hidden", x)) * (1 + calls.value)

    mutable = ("batch_stats", "counters", "totals")
    variables = check_by_argument(compact(body)(), streams=(), mutable=mutable)
    assert variables["counters"]["calls"] == 3


def test_parameters_that_only_training_uses_are_made():
    def body(self, x, train):
        logits = Dense(2, name="head")(x)
        return logits + 0.3 * Dense(2, name="auxiliary")(x) if train else logits

    assert "auxiliary" in check_by_argument(compact(body)(), (), init_mode=True)["params"]


def test_a_stream_that_a_lifted_transform_leaves_out_falls_back_on_params():
    def cell(self, x, train):
        return nn.Dropout(0.5, deterministic=not train)(Dense(2)(x))

    module = nn.vmap(compact(cell), {"params": None}, {"params": False}, in_axes=(0, None))()
    check_by_argument(module, streams=("dropout", "params"))


def test_a_mode_in_the_fields_of_submodules_is_switched_and_tied_weights_stay_tied():
    block = compact(lambda self, x: norm_and_drop(x, self.is_training), is_training=True)

    def stack(train):
        tied = Dense(3)
        return nn.Sequential([tied, nn.Dropout(0.2, deterministic=not train), tied, block(train)])

    check_by_field(stack(True), stack(True), stack(False))


def outputs_of(module, inputs=lambda x: x):
    """The adapter's outputs in training and in evaluation, for inputs that are all one."""
    seen = []

    def loss(outputs, y):
        seen.append(outputs)
        return outputs

    batch = inputs(np.ones((8, 8), np.float32)), np.zeros(8)
    task = og.tasks.from_linen(module, batch, loss=loss)

    def call(key):
        task.loss(*task.init(INIT_KEY), jax.tree.map(jnp.asarray, batch), key)
        return seen[-1]

    return jax.jit(lambda: (call(INIT_KEY), call(None)))()


def drop(x, train):
    return nn.Dropout(0.5, deterministic=not train)(x)


@dataclasses.dataclass(frozen=True)
class Config:
    deterministic: bool = True


class BuiltInSetup(nn.Module):
    def setup(self):
        self.block = compact(lambda self, x: drop(x, self.train), train=True)()

    def __call__(self, x):
        return self.block(x)


def merged(self, x, deterministic=None):
    return drop(x, not nn.merge_param("deterministic", self.deterministic, deterministic))


def keyed(self, x, rng=None):
    return nn.Dropout(0.5, deterministic=rng is None)(x, rng=rng)


def noisy(self, x):
    return nn.Dropout(0.5, deterministic=not self.has_rng("noise"), rng_collection="noise")(x)


ByArgument = compact(lambda self, x, train=True: drop(x, train))
ByField = compact(lambda self, x: drop(x, self.train), train=None)
Jitted = nn.jit(compact(noisy))
# Each of these is dropout of a half, and nothing else.
DROPOUTS = {
    "field": ByField(True),
    "field built for evaluation": ByField(False),
    "field left unset": ByField(),
    "field of a submodule built for evaluation": nn.Sequential([ByField(False)]),
    "field of a submodule built in setup": BuiltInSetup(),
    "config": compact(lambda self, x: drop(x, not self.config.deterministic), config=Config())(),
    "field or argument, as a field": compact(merged, deterministic=None)(False),
    "field or argument, as an argument": compact(merged, deterministic=None)(),
    "keyword": compact(lambda self, x, *, is_train: drop(x, is_train))(),
    "dropout switch": compact(lambda self, x, enable_dropout=False: drop(x, enable_dropout))(),
    "argument that is not passed on": compact(lambda self, x: ByArgument()(x))(),
    "layer without a mode": nn.Sequential([nn.Dropout(0.5)]),
    "key argument": compact(keyed)(),
    "no batch_stats": compact(lambda self, x: drop(x, self.is_mutable_collection("batch_stats")))(),
    "remat": nn.remat(ByArgument, static_argnums=(2,))(),
    "jit": nn.jit(ByArgument, static_argnames="train")(),
    "jitted has_rng": Jitted(),
    "jitted has_rng, now in the cache": Jitted(),
}


@pytest.mark.parametrize("name", DROPOUTS)
def test_dropout_is_on_in_training_only(name):
    training, evaluation = outputs_of(DROPOUTS[name])
    assert set(np.unique(training)) == {0, 2}
    assert (evaluation == 1).all()


@pytest.mark.parametrize(
    "module",
    [
        compact(lambda self, x, train: self.part(x), part=None)(ByField(False)),
        compact(lambda self, x: self.part(x), part=None, train=True)(ByField(False)),
        compact(lambda self, x: ByField(False)(x))(),
    ],
)
def test_a_part_that_is_frozen_in_evaluation_mode_stays_so(module):
    training, _ = outputs_of(module)
    assert (training == 1).all()


@pytest.mark.parametrize(
    ("body", "inputs"),
    [
        (lambda self, x: x[0] - x[1], lambda x: (3 * x, x)),
        (lambda self, x: x["a"] - x["b"], lambda x: {"a": 3 * x, "b": x}),
        (lambda self, a, b, train: a - b, lambda x: (3 * x, x)),
        (lambda self, b, a=None: a - b, lambda x: {"a": 3 * x, "b": x}),
    ],
)
def test_several_inputs_arrive_as_the_model_takes_them(body, inputs):
    assert (np.array(outputs_of(compact(body)(), inputs)) == 2).all()


def test_a_model_that_always_writes_may_do_so_in_evaluation():
    def body(self, x):
        calls = self.variable("counters", "calls", lambda: 0.0)
        calls.value += 1
        return x * calls.value

    assert (np.array(outputs_of(compact(body)())) == 2).all()


def test_an_init_that_reads_the_data_sees_a_whole_batch():
    module = compact(lambda self, x: x * self.param("scale", lambda key: 1 / x.std(0)))()
    task = og.tasks.from_linen(module, TRAIN, batch_size=5)
    params, _ = jax.jit(task.init)(INIT_KEY)
    assert_close(params["scale"], 1 / TRAIN[0][:5].std(0))


def test_a_parameter_behind_stop_gradient_does_not_decay():
    def body(self, x):
        table = self.param("table", nn.initializers.ones, (3,))
        return Dense(2)(x * jax.lax.stop_gradient(table))

    # A mask that names every leaf, the frozen one too.
    optimizer = optax.adamw(0.1, weight_decay=1.0, mask={"table": True, "Dense_0": True})
    params = run(task_of(compact(body)()), optimizer).params()["params"]
    assert (params["table"] == 1).all()
    assert (params["Dense_0"]["bias"] != 0).all()


def lazy(self, x):
    if not self.is_initializing():
        self.variable("batch_stats", "late", jnp.zeros, ())
    return Dense(2)(x)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda self, x, live=True: Dense(2)(drop(x, live)), "Dropout_0 draws dropout masks"),
        (lambda self, x: Dense(2)(nn.BatchNorm(False)(x)), "BatchNorm_0 normalizes by the batch"),
        (lambda self, x, mode="eval": Dense(2)(x), "mode='eval'.*boolean named `train`"),
        (lambda self, x, phase: Dense(2)(x), "argument: 'phase'.*Name the mode"),
        (lazy, "batch_stats/late in apply but not in init"),
    ],
)
def test_what_cannot_be_inferred_is_refused(body, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trace(task_of(compact(body)()))


def test_making_a_task_traces_nothing():
    calls = []
    task = task_of(compact(lambda self, x: calls.append(x) or Dense(2)(x))())
    assert not calls
    trace(task)
    assert calls
