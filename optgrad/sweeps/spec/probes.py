"""Numbers and small arrays that a sweep records as it trains."""

import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from optgrad.transforms.leaves import Tree, global_norm

Probes: TypeAlias = Mapping[str, Callable[..., Any]]

# The most numbers that a probe gives at once.
_MAX_VALUES = 2**16
# What a probe can ask for, each with the other names that people give it.
_OFFERED = {
    "params": (),
    "grads": ("g", "gs", "grad", "gradient", "gradients"),
    "updates": ("u", "update", "delta", "deltas"),
    "state": ("opt_state", "optimizer_state", "states"),
    "loss": ("value", "losses", "batch_loss"),
    "step": (),
    "batch": (),
}
_MEANINGS = {alias: name for name, aliases in _OFFERED.items() for alias in (name, *aliases)}


def grad_norm(grads: Tree) -> Any:
    """A probe: the Euclidean norm of the whole gradient."""
    return global_norm(grads)


def update_norm(updates: Tree) -> Any:
    """A probe: the Euclidean norm of the whole update."""
    return global_norm(updates)


def _check_arguments(name: str, probe: Callable[..., Any]) -> None:
    """Refuse an argument that means one thing, and would get the parameters or nothing."""
    parameters = inspect.signature(probe).parameters
    required = [
        each.name
        for each in parameters.values()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    gets_params = len(required) == 1 and not parameters.keys() & _OFFERED.keys()
    for argument in (each for each in required if each not in _OFFERED):
        words = [argument.lower().strip("_"), *argument.lower().split("_")]
        nearest = [x for word in words for x in difflib.get_close_matches(word, _MEANINGS, 1, 0.8)]
        meant = _MEANINGS[nearest[0]] if nearest else None
        if not (gets_params and meant in (None, "params")):
            guess = f"Did you mean {meant}? " if meant else ""
            raise TypeError(
                f"The probe {name!r} takes {argument!r}. {guess}"
                f"A probe's arguments may be {', '.join(_OFFERED)}."
            )


def named(probes: Probes | Iterable[Callable[..., Any]]) -> Probes:
    """The probes by name. Those in a list go by their functions' names."""
    if not isinstance(probes, Iterable) or isinstance(probes, str):
        one = getattr(probes, "__name__", "og.grad_norm")
        raise TypeError(f"probes must be a list or a dict of functions, as in probes=[{one}].")
    is_named = isinstance(probes, Mapping)
    functions = list(probes.values() if isinstance(probes, Mapping) else probes)
    for function in functions:
        if not callable(function):
            raise TypeError(f"A probe must be a function, such as og.grad_norm, not {function!r}.")
    names = list(map(str, probes)) if is_named else [getattr(f, "__name__", "") for f in functions]
    for name, function in zip(names, functions, strict=True):
        _check_arguments(name, function)
    if not is_named and (len(set(names)) < len(names) or not all(map(str.isidentifier, names))):
        raise ValueError("These probes have no names of their own: pass a dict of them.")
    return dict(zip(names, functions, strict=True))


def _flattened(name: str, value: Any) -> dict[str, jax.Array]:
    """A probe's value as real arrays of at least single precision, one for each entry of a dict."""
    if isinstance(value, Mapping):
        parts = (_flattened(f"{name}_{key}", each) for key, each in value.items())
        return {own: array for part in parts for own, array in part.items()}
    try:
        array = jnp.asarray(value)
    except (TypeError, ValueError):
        raise TypeError(
            f"The probe {name!r} must give a number, an array, a list of numbers or a dict of "
            f"those, but gives a {type(value).__name__}."
        ) from None
    if jnp.iscomplexobj(array):
        raise TypeError(f"The probe {name!r} must be real, but is complex.")
    if array.size > _MAX_VALUES:
        raise ValueError(
            f"The probe {name!r} has shape {array.shape}, and the limit is {_MAX_VALUES:,} "
            "numbers. Reduce it, or take the weights from result.params()."
        )
    return {name: array.astype(jnp.promote_types(array.dtype, jnp.float32))}


def observe(probes: Probes, **seen: Any) -> dict[str, Any]:
    """Call each probe on what its arguments name, or else on the parameters."""
    values: dict[str, Any] = {}
    for name, probe in probes.items():
        wanted = {k: seen[k] for k in inspect.signature(probe).parameters if k in seen}
        value = probe(**wanted) if wanted else probe(seen["params"])
        values |= _flattened(name, value)
    return values


def probe_dims(name: str, shape: Sequence[int]) -> list[str]:
    """What the results call the axes of a probe's value."""
    return [f"{name}_index{axis if len(shape) > 1 else ''}" for axis in range(len(shape))]
