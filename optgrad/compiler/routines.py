"""Call LAPACK safely from code that users may map with `vmap`, outside any sweep."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from jax.custom_batching import sequential_vmap

from optgrad.compiler.target import Target

F = TypeVar("F", bound=Callable[..., Any])


def one_at_a_time(routine: F) -> F:
    """On a CPU, loop over a `vmap`ped LAPACK routine.

    Batched, it waits on the thread pool that it runs in, and two such calls at once can deadlock.
    """
    looped = jax.jit(sequential_vmap(routine))

    @functools.wraps(routine)
    def call(*arrays: jax.Array) -> Any:
        return (looped if Target.default().is_cpu else routine)(*arrays)

    return cast(F, call)
