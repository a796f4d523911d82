"""Make `vmap` over a chunk of runs give what each run gives alone, and map no more than it must."""

import functools
from typing import Any

import jax
from jax import lax
from jax.custom_batching import sequential_vmap
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxprs_in_params

from optgrad import jaxprs
from optgrad.jaxprs import NO_TAGS, Tags
from optgrad.sweeps.run import BY_CONFIG, BY_RUN, BY_SEED, Carry, Run, Traced

# Under `vmap`, runs would share a mutable array, or a call that has effects on the host.
UNMAPPABLE = frozenset({"new_ref", "empty_ref", "io_callback"})
# Other generators draw all of a mapped array's numbers from its first key.
_MAPPABLE_KEYS = ("threefry2x32",)
_MAPPABLE = jaxprs.ELEMENTWISE | {
    each.name for each in vars(lax).values() if isinstance(each, Primitive)
}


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
        jax.eval_shape(jax.vmap(functools.partial(jaxprs.bind, eqn)), stacked)
    except NotImplementedError:
        return False
    return True


def loop_where_vmap_differs(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """The equations, with those that `vmap` would change or refuse made to loop under it."""

    def looping(eqn: JaxprEqn) -> JaxprEqn:
        return jaxprs.calling(eqn, sequential_vmap(lambda *inputs: jaxprs.bind(eqn, [*inputs])))

    return [eqn if _maps_faithfully(eqn) else looping(eqn) for eqn in jaxpr.eqns]


def number_tags(numbers: Any) -> Any:
    return jax.tree.map(lambda number: BY_CONFIG if number.ndim else NO_TAGS, numbers)


def _propagate(traced: Traced, *tags: Any) -> Any:
    results = jaxprs.propagate(traced.closed, jax.tree.leaves([number_tags(traced.numbers), tags]))
    return jax.tree.structure(traced.outputs).unflatten(results)


def carry_tags(run: Run) -> Carry:
    """What each leaf of the carry varies by.

    A step counter varies by nothing. Left unmapped, it lets a `lax.cond` skip its work.
    """
    first = _propagate(run.init_optimizer, _propagate(run.init_model, BY_SEED))
    leaves, structure = jax.tree.flatten(first._replace(diverged_at=BY_RUN))

    def after_a_step(leaves: list[Tags]) -> list[Tags]:
        carry = structure.unflatten(leaves)
        outcomes = [carry]
        for size, step in run.steps.items():
            batch = [NO_TAGS if size is None else BY_SEED] * len(step.inputs[-1])
            outcomes.append(_propagate(step, BY_SEED, NO_TAGS, carry, batch)[0])
        # The model that is evaluated is laid out like the one that is trained.
        if run.eval_model:
            outcomes.append(carry._replace(model=_propagate(run.eval_model, carry)))
        return jax.tree.leaves(jax.tree.map(Tags.union, *outcomes))  # type: ignore[no-any-return]

    return structure.unflatten(jaxprs.settled(after_a_step, leaves))  # type: ignore[no-any-return]
