"""Drive any Optax transformation from a compiled loop, or say why that cannot be done."""

import functools
from typing import Any

import jax
import optax

from optgrad.transforms.leaves import Tree


def check_optimizer(optimizer: Any) -> None:
    """Refuse anything that is not an optimizer, with a guess at what was meant."""
    has_methods = all(callable(getattr(optimizer, name, None)) for name in ("init", "update"))
    if has_methods and not isinstance(optimizer, type):
        return
    if callable(optimizer):
        function = optimizer.func if isinstance(optimizer, functools.partial) else optimizer
        name = getattr(function, "__name__", type(function).__name__)
        raise TypeError(
            f"optimizer is the function {name}, and not an optimizer. If it makes one, call it: "
            f"minimize(fn, params, {name}(...)), with a learning rate if it takes one. If it is a "
            "schedule, give it to an optimizer as the learning rate."
        )
    raise TypeError(
        "optimizer must be an Optax transformation, such as og.adam(0.01), but has the type "
        f"{type(optimizer).__name__}. Further arguments of the loss go in args=(...)."
    )


def first_state(optimizer: Any, params: Tree) -> Any:
    """`optimizer.init(params)`, checked to be something that a loop can carry."""
    state = optimizer.init(params)

    def is_lookahead(node: Any) -> bool:
        return isinstance(node, optax.LookaheadState)

    for path, leaf in jax.tree.leaves_with_path(state, is_leaf=is_lookahead):
        if is_lookahead(leaf):
            raise TypeError(
                "optax.lookahead keeps two sets of parameters, and minimize has one. Pass the "
                "optimizer inside it."
            )
        if not isinstance(leaf, bool | int | float | complex) and not hasattr(leaf, "dtype"):
            raise TypeError(
                f"The optimizer's {_name(path)} is {leaf!r}, but a state may hold only arrays and "
                "numbers. Keep it outside the state."
            )
    return state


def update(
    optimizer: Any,
    arguments: tuple[Tree, Any, Tree],
    offered: dict[str, Any],
    on_request: dict[str, Any],
) -> tuple[Tree, Any]:
    """`optimizer.update(grads, state, params)`, with the extra arguments that it wants.

    Some stages refuse the extra arguments that others need, and a chain's signature hides which.
    Only the error from a call names them.

    Args:
        arguments: The gradients, the state and the parameters.
        offered: Passed unless they are refused.
        on_request: Passed only if they are missed.
    """
    try:
        updates, new_state = optimizer.update(*arguments, **offered)
    except (TypeError, ValueError) as error:
        message = str(error)
        refused = {name for name in offered if f"unexpected keyword argument '{name}'" in message}
        missed = {name for name in on_request if name in message}
        if not refused and not missed:
            raise
        extras = offered | on_request
        now_offered = {name: extras[name] for name in (offered.keys() - refused) | missed}
        still_on_request = {name: extras[name] for name in on_request.keys() - missed}
        return update(optimizer, arguments, now_offered, still_on_request)
    _check_carried(arguments[1], new_state)
    return updates, new_state


def _name(path: Any) -> str:
    return f"state{jax.tree_util.keystr(path)}"


def _check_carried(old: Any, new: Any) -> None:
    mend = "Make init return a state with the structure, shapes and types that update returns."
    before, after = jax.tree.structure(old), jax.tree.structure(new)
    if before != after:
        raise TypeError(f"The optimizer's state changes from {before} to {after}. {mend}")
    for (path, was), now in zip(jax.tree.leaves_with_path(old), jax.tree.leaves(new), strict=True):
        was, now = jax.typeof(was), jax.typeof(now)
        # The loop promotes a state that starts as a Python number to the type that it becomes.
        if was.shape != now.shape or (was.dtype != now.dtype and not was.weak_type):
            raise TypeError(
                f"The optimizer's {_name(path)} changes from {was.str_short()} to "
                f"{now.str_short()}. {mend}"
            )
