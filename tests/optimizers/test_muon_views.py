"""What Muon takes for a matrix in the stock layers of Linen, NNX and Equinox."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from optax.contrib import MuonDimensionNumbers

import optgrad as og
from optgrad.testing import assert_matches
from optgrad.transforms.paths import name_of
from optgrad.transforms.views import views_of

KEY = jax.random.key(0)


def matrices(params, **options):
    """By name, each matrix leaf's number of matrices, inputs and outputs."""
    names = [name_of(path) for path, _ in jax.tree.leaves_with_path(params)]
    pairs = zip(names, views_of(params, **options), strict=True)
    return {name: (view.count, *view.matrix) for name, view in pairs if view}


def attention(prefix, count=1):
    inputs = {f"{prefix}{name}/kernel": (count, 6, 8) for name in ("query", "key", "value")}
    return inputs | {f"{prefix}out/kernel": (count, 8, 6)}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        x = nn.MultiHeadAttention(2, qkv_features=8, name="attention")(nn.LayerNorm()(x))
        return nn.Dense(6, use_bias=False)(nn.Dense(7, name="up")(x)), None


class Linen(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(11, 6)(tokens) + self.param("pos_embedding", nn.initializers.zeros, (5, 6))
        x = nn.MultiHeadAttention(2, qkv_features=8, use_bias=False, name="plain")(x)
        scanned = nn.scan(Block, {"params": 0}, split_rngs={"params": True}, length=3)
        x, _ = scanned(name="stack")(x, None)
        x = nn.Conv(4, 3, name="line")(x)
        x = nn.Conv(9, (2, 3), use_bias=False, name="image")(x[:, None])
        return nn.DenseGeneral((2, 5), name="head")(x)


def linen_params():
    return jax.eval_shape(Linen().init, KEY, jnp.zeros((1, 5), int))["params"]


def test_linen():
    assert matrices(linen_params()) == {
        **attention("plain/"),
        **attention("stack/attention/", 3),
        "stack/up/kernel": (3, 6, 7),
        "stack/Dense_0/kernel": (3, 7, 6),
        "line/kernel": (1, 18, 4),
        "image/kernel": (1, 24, 9),
        "head/kernel": (1, 9, 10),
    }


def test_nnx():
    def make():
        rngs = nnx.Rngs(0)
        layers = nnx.Dict(
            tokens=nnx.Embed(11, 6, rngs=rngs),
            mixer=nnx.MultiHeadAttention(2, 6, 8, rngs=rngs),
            image=nnx.Conv(3, 5, (2, 2), rngs=rngs),
            stack=nnx.vmap(lambda key: nnx.Linear(4, 7, rngs=nnx.Rngs(key)))(
                jax.random.split(KEY, 4)
            ),
            head=nnx.Linear(6, 2, rngs=rngs),
        )
        return nnx.state(layers, nnx.Param)

    assert matrices(jax.eval_shape(make), exclude="head") == {
        **attention("mixer/"),
        "image/kernel": (1, 12, 5),
        "stack/kernel": (4, 4, 7),
    }


def test_equinox():
    def make():
        layers = {
            "tokens": eqx.nn.Embedding(11, 6, key=KEY),
            "norm": eqx.nn.LayerNorm((5, 6)),
            "image": eqx.nn.Conv2d(3, 5, 2, key=KEY),
            "line": eqx.nn.ConvTranspose1d(3, 5, 2, key=KEY),
            "cell": eqx.nn.GRUCell(4, 2, key=KEY),
            "stack": eqx.filter_vmap(lambda key: eqx.nn.Linear(4, 7, key=key))(
                jax.random.split(KEY)
            ),
            "mixer": eqx.nn.MultiheadAttention(2, 6, vo_size=4, key=KEY),
        }
        return eqx.filter(layers, eqx.is_array)

    assert matrices(jax.eval_shape(make), exclude=["query_proj", "mixer/key_proj"]) == {
        "image/weight": (1, 12, 5),
        "line/weight": (1, 6, 5),
        "cell/weight_ih": (1, 4, 6),
        "cell/weight_hh": (1, 2, 6),
        "stack/weight": (2, 4, 7),
        "mixer/value_proj/weight": (1, 6, 8),
        "mixer/output_proj/weight": (1, 8, 6),
    }


def test_the_built_in_convolutions_are_matrices():
    params = jax.eval_shape(og.tasks.digits_cnn().init, KEY)
    assert set(matrices(params)) == {f"{layer}/w" for layer in range(len(params))}


def test_dimension_numbers_mean_what_they_mean_to_optax():
    params = {
        "a": np.ones((2, 3, 4, 5), "f"),
        "b": [np.ones((3, 5), "f")],
        "c": np.ones((2, 2), "f"),
    }
    numbers = {"a": MuonDimensionNumbers((3, 0), -2), "b": MuonDimensionNumbers(1, 0), "c": None}
    options = {"muon_weight_dimension_numbers": numbers, "weight_decay": 0.1}
    ours, theirs = (each.muon(0.1, **options) for each in (og, optax.contrib))
    assert_matches(ours, theirs, steps=20, params=[params])


def test_attention_may_have_fewer_heads_of_keys_than_of_queries():
    shapes = {"query": (6, 4, 2), "key": (6, 1, 2), "value": (6, 1, 2), "out": (4, 2, 6)}
    params = {name: {"kernel": np.ones(shape)} for name, shape in shapes.items()}
    assert matrices(params) == attention("") | {"key/kernel": (1, 6, 2), "value/kernel": (1, 6, 2)}


def test_plain_trees_go_by_their_names():
    w = np.ones((2, 3))
    params = {"tok_emb": w, "wte": {"weight": w}, "member": w, "up": {"weight": w}, "cube": w[None]}
    assert set(matrices(params)) == {"member", "up/weight"}


def test_a_mask_can_exclude():
    params = {"body": np.ones((2, 3)), "head": {"w": np.ones((3, 2))}}
    for mask in ({"body": False, "head": True}, lambda p: jax.tree.map(lambda w: len(w) == 3, p)):
        assert set(matrices(params, exclude=mask)) == {"body"}


def test_print_rules_follows_wrappers(capsys):
    muon = og.with_ema(og.cautious(og.muon(0.1, exclude="head")))
    is_frozen = {name: name == "line" for name in linen_params()}
    og.print_rules(og.split(is_frozen, optax.set_to_zero(), muon), linen_params())
    rows = {" ".join(line.split()) for line in capsys.readouterr().out.splitlines()}
    assert len(rows) == 1 + len(jax.tree.leaves(linen_params()))
    assert rows > {
        "Embed_0/embedding (11, 6) as it is scale_by_adam",
        "head/kernel (9, 2, 5) as it is scale_by_adam",
        "line/kernel (3, 6, 4) as it is none",
        "stack/attention/out/kernel (3, 2, 4, 6) 3 of 8 in × 6 out orthogonalize",
    }


@pytest.mark.parametrize(
    "numbers", [(0, 2), (1, -1), ((0, 0), 1), ((), 1)], ids=["range", "same", "twice", "empty"]
)
def test_dimension_numbers_that_do_not_fit_are_refused(numbers):
    optimizer = og.muon(0.1, muon_weight_dimension_numbers=MuonDimensionNumbers(*numbers))
    with pytest.raises(ValueError, match=r"does not fit 'layer/w', whose shape is \(3, 2\)"):
        optimizer.init({"layer": {"w": jnp.ones((3, 2))}})
