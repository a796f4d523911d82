"""A training problem: a model's initializer, its loss and its data."""

import dataclasses
import inspect
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from optgrad.compiler import is_concrete
from optgrad.transforms.leaves import Tree, is_float

# By the prefix that its metrics get, the argument that holds each split.
SPLIT_NAMES = {"train": "train", "val": "validation", "test": "test"}
_FUNCTIONS = {
    "init": "a key",
    "loss": "(params, batch, key)",
    "metrics": "(params, batch) that returns a dict",
    "build": "what init returns",
}


def whole_number(name: str, value: Any, least: int = 1, most: int = 2**31 - 1) -> int:
    """`value` as an int, or an error that names the argument."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, but is {value!r}.") from None
    if not least <= number <= most:
        raise ValueError(f"{name}={number} is out of range: it must be from {least} to {most:,}.")
    return number


def count_examples(data: Tree) -> int:
    """The length of the first axis, which every array in `data` shares."""
    return len(jax.tree.leaves(data)[0])


def named_arrays(name: str, data: Tree) -> dict[str, Any]:
    """A split's arrays, by names such as `train[0]`."""
    leaves = jax.tree.leaves_with_path(data)
    return {name + jax.tree_util.keystr(path): array for path, array in leaves}


def _refuse_iterator(name: str) -> NoReturn:
    alternative = ", or a function from a key to a batch" if name == "train" else ""
    raise TypeError(
        f"{name} is an iterator, which a compiled loop cannot read. Pass arrays that hold all of "
        f"the examples{alternative}."
    )


def _checked_data(name: str, data: Tree) -> Tree:
    if isinstance(data, Iterator):
        _refuse_iterator(name)
    data = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else np.asarray(x), data)
    arrays = named_arrays(name, data)
    for where, array in arrays.items():
        if array.ndim == 0 or (isinstance(array, np.ndarray) and array.dtype.kind in "OSUMm"):
            raise TypeError(
                f"{where} must be a numeric array with the examples along its first axis, but has "
                f"shape {array.shape} and dtype {array.dtype}. Convert it with np.asarray."
            )
        if is_concrete(array) and (example := first_example(np.isnan, array)) is not None:
            raise ValueError(f"{where} contains NaN, first in example {example}.")
    if len(set(map(len, arrays.values()))) > 1:
        found = ", ".join(f"{where} has {len(array)}" for where, array in arrays.items())
        raise ValueError(f"The arrays of {name} must be of equal length, but {found}.")
    if not any(map(len, arrays.values())):
        raise ValueError(f"{name} is empty: it has no examples.")
    return data


def first_example(test: Callable[[Any], Any], array: Any) -> int | None:
    """The first example with a floating-point entry that passes the test."""
    if not is_float(array) or not (found := test(array)).any():
        return None
    return int(np.unravel_index(found.argmax(), array.shape)[0])


def _unlike_shapes(name: str, data: Tree, train: Tree) -> Iterator[tuple[str, Any, Any]]:
    """In words and as shapes, where a split's examples differ from those of training."""
    ours, theirs = named_arrays("", data), named_arrays("", train)
    for path in (path for path in ours if path in theirs):
        one, other = ours[path].shape[1:], theirs[path].shape[1:]
        if one != other:
            words = (
                f"An example of {name}{path} has shape {one}, but one of train{path} has {other}"
            )
            yield words, one, other


def shape_differences(name: str, data: Tree, train: Tree) -> list[str]:
    return [words for words, _, _ in _unlike_shapes(name, data, train)]


def check_alike(name: str, data: Tree, train: Tree) -> None:
    """Refuse shapes that would broadcast. Others may differ, as the lengths of sequences do."""
    for words, one, other in _unlike_shapes(name, data, train):
        if len(one) != len(other) or any(
            a != b and 1 in (a, b) for a, b in zip(one, other, strict=True)
        ):
            raise ValueError(f"{words}. Reshape one of them, or they would be broadcast.")


def _unrepresentable(array: Any, dtype: Any) -> Any:
    """A finite entry that is beyond the range of `dtype`, or None."""
    limits = (jnp.iinfo if jnp.issubdtype(dtype, jnp.integer) else jnp.finfo)(dtype)
    for part in (array.real, array.imag) if np.iscomplexobj(array) else (array,):
        finite = {"where": np.isfinite(part), "initial": 0}
        for end in (part.min(**finite), part.max(**finite)):
            if not limits.min <= end <= limits.max:
                return end
    return None


def check_functions(task: "Task", optional: Collection[str] = ("metrics", "build")) -> None:
    """Refuse a field that is no function. Those that are `optional` may be None."""
    for name, arguments in _FUNCTIONS.items():
        function = getattr(task, name)
        if not (callable(function) or (function is None and name in optional)):
            kind = type(function).__name__
            raise TypeError(f"{name} must be a function of {arguments}, but is a {kind}.")


def check_fits_types(task: "Task") -> None:
    """Refuse data that the 32-bit types of JAX would turn into other numbers."""
    for split, data in task.splits.items():
        for where, array in named_arrays(SPLIT_NAMES[split], data).items():
            dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
            if dtype != array.dtype and (entry := _unrepresentable(array, dtype)) is not None:
                raise ValueError(
                    f"{where} holds {entry}, which does not fit the {dtype} that JAX would make of "
                    f"its {array.dtype}. Shift or scale it, or turn on jax_enable_x64."
                )


@dataclasses.dataclass(frozen=True)
class Generated:
    """A function from a key to a batch, which says how many examples measure its loss well."""

    draw: Callable[[jax.Array], Tree]
    evaluated_on: int

    def __call__(self, key: jax.Array) -> Tree:
        return self.draw(key)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Task:
    """What a sweep trains.

    Args:
        init: From a key to the initial parameters. Seed s gets `jax.random.key(s)`.
        loss: From (params, batch, key) to a scalar. In training the key is new at every step. In
            evaluation it is None, and the batch is a whole split.
        train: Any pytree of arrays with the examples first, or None for a closed-form loss, or
            a function that generates a batch from a key.
        validation: Data for choosing among configurations.
        test: Data for reporting. It never affects a choice.
        batch_size: Examples per step. None is the full batch.
        metrics: From (params, batch) to a dict of scalars. The batch is a whole split.
        has_state: For running statistics, which are kept per run and never optimized. `init`
            then returns (params, state), `loss` maps (params, state, batch, key) to
            (scalar, new state), and `metrics` takes (params, state, batch).
        build: Turns what `init` returns into what `Result.params` returns, such as a module.
    """

    init: Callable[[jax.Array], Tree]
    loss: Callable[..., Any]
    train: Tree = None
    validation: Tree = None
    test: Tree = None
    batch_size: int | None = None
    metrics: Callable[..., Mapping[str, Any]] | None = None
    has_state: bool = False
    build: Callable[[Tree], Any] | None = None

    def __post_init__(self) -> None:
        # A task may be made for its data alone, and get its functions from `dataclasses.replace`.
        check_functions(self, optional=_FUNCTIONS)
        if inspect.isgeneratorfunction(self.train):
            _refuse_iterator("train")
        for name in SPLIT_NAMES.values():
            if getattr(self, name) is not None and not (name == "train" and callable(self.train)):
                object.__setattr__(self, name, _checked_data(name, getattr(self, name)))
                check_alike(name, getattr(self, name), self.splits["train"])
        if self.batch_size is None:
            return
        object.__setattr__(self, "batch_size", whole_number("batch_size", self.batch_size))
        if not self.examples:
            raise ValueError(f"batch_size={self.batch_size} needs arrays in train to draw from.")
        if self.batch_size > self.examples:
            raise ValueError(
                f"batch_size={self.batch_size} is larger than the {self.examples} examples in "
                "train. Lower it, or pass None for the full batch."
            )

    @property
    def examples(self) -> int:
        """The number of training examples, which is 0 if they are generated or there are none."""
        return 0 if self.splits["train"] is None else count_examples(self.train)

    @property
    def splits(self) -> dict[str, Tree]:
        """The data to evaluate on, by the prefix that its metrics get."""
        held_out = {"val": self.validation, "test": self.test}
        train = None if callable(self.train) else self.train
        return {"train": train} | {k: v for k, v in held_out.items() if v is not None}

    def __repr__(self) -> str:
        sizes = [f"{k}: {count_examples(v):,}" for k, v in self.splits.items() if v is not None]
        return f"Task({', '.join([*sizes, f'batch_size: {self.batch_size}'])})"
