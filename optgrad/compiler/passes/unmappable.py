"""Make `vmap` over runs give what each run gives alone."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.extend.core import JaxprEqn, Primitive, jaxprs_in_params

from optgrad.compiler.jaxprs.families import ELEMENTWISE
from optgrad.compiler.jaxprs.interpreter import bind

# Other generators draw all of a mapped array's numbers from its first key.
_MAPPABLE_KEYS = ("threefry2x32",)
_MAPPABLE = ELEMENTWISE | {each.name for each in vars(lax).values() if isinstance(each, Primitive)}


def _maps_faithfully(eqn: JaxprEqn) -> bool:
    name, avals = eqn.primitive.name, [atom.aval for atom in eqn.invars]
    if name in ("random_bits", "random_split", "random_fold_in", "random_gamma"):
        return avals[0].dtype in map(jax.random.key_dtype, _MAPPABLE_KEYS)
    if name.startswith(("ragged_dot", "rng_bit_generator")):
        return False
    if name in _MAPPABLE or eqn.effects or not avals or any(jaxprs_in_params(eqn.params)):
        return True
    stacked = [jax.ShapeDtypeStruct((2, *aval.shape), aval.dtype) for aval in avals]
    try:
        jax.eval_shape(jax.vmap(functools.partial(bind, eqn)), stacked)
    except NotImplementedError:
        return False
    return True


def looping_under_vmap(eqn: JaxprEqn) -> Callable[..., Any] | None:
    """A function that loops under `vmap`, for an equation that it would change or refuse."""
    return None if _maps_faithfully(eqn) else sequential_vmap(lambda *xs: bind(eqn, [*xs]))
