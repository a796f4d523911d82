"""Scalars that a sweep records at every update."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import optax

from optgrad.sweeps.task import Tree

Probes: TypeAlias = Mapping[str, Callable[..., Any]]


def grad_norm(grads: Tree) -> Any:
    """A probe: the Euclidean norm of the whole gradient."""
    return optax.tree.norm(grads)


def update_norm(updates: Tree) -> Any:
    """A probe: the Euclidean norm of the whole update."""
    return optax.tree.norm(updates)


def named(probes: Probes | Iterable[Callable[..., Any]]) -> Probes:
    """The probes by name. Those in a list go by their functions' names."""
    is_named = isinstance(probes, Mapping)
    functions = list(probes.values() if isinstance(probes, Mapping) else probes)
    for function in functions:
        if not callable(function):
            raise TypeError(f"A probe must be a function, such as og.grad_norm, not {function!r}.")
    names = list(map(str, probes)) if is_named else [getattr(f, "__name__", "") for f in functions]
    if not is_named and (len(set(names)) < len(names) or not all(map(str.isidentifier, names))):
        raise ValueError("These probes have no names of their own: pass a dict of them.")
    return dict(zip(names, functions, strict=True))


def observe(probes: Probes, seen: Mapping[str, Any]) -> dict[str, Any]:
    """Call each probe on what its arguments name, or else on the parameters."""
    values: dict[str, Any] = {}
    for name, probe in probes.items():
        wanted = {k: seen[k] for k in inspect.signature(probe).parameters if k in seen}
        value = probe(**wanted) if wanted else probe(seen["params"])
        is_dict = isinstance(value, Mapping)
        values |= {f"{name}_{k}": v for k, v in value.items()} if is_dict else {name: value}
    return values
