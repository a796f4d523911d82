"""Which orders of stages can descend, judged by the role that each stage plays."""

import enum
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias


class Role(enum.StrEnum):
    """What a stage does that matters to its place in a chain. Its name in lower case serves too.

    Attributes:
        RATE: Flips the sign, and so turns a direction into a step. A chain may have one.
        PENALTY: Adds a term in the weights, as weight decay does. It goes before the rate.
        NORMALIZER: Sets the size of its output, as Adam's division does. It goes before the rate.
        PROXIMAL: Corrects or records a finished step. It goes after the rate.
        SCALE: Multiplies by a positive number. It goes anywhere.
    """

    RATE = enum.auto()
    PENALTY = enum.auto()
    NORMALIZER = enum.auto()
    PROXIMAL = enum.auto()
    SCALE = enum.auto()
    # Multiplies by a number whose sign cannot be read, such as a traced one.
    UNKNOWN_SIGN = enum.auto()
    # `optax.scale(-1)` at the head of a chain, which is how an objective is maximized.
    NEGATION = enum.auto()


class Mark(NamedTuple):
    """A role that a stage plays.

    Attributes:
        branch: The branches, from the outermost in, that lead to the stage. If there are none, it
            acts on every leaf at every step.
    """

    role: Role
    name: str
    is_ours: bool = True
    branch: tuple[Hashable, ...] = ()


Marks: TypeAlias = tuple[Mark, ...]

_AFTER_THE_RATE = {
    Role.RATE: "each flips the sign, so together they would climb the loss. Keep one; to schedule "
    "an optimizer, pass the schedule as its learning_rate",
    Role.PENALTY: "there it would grow the weights. Move it before the learning-rate stage",
    Role.NORMALIZER: "there it would cancel the rate. Move it before the learning-rate stage",
}


def in_series(stages: Iterable[Marks]) -> Marks:
    """The marks of a chain, from those of its stages."""
    return tuple(
        mark._replace(role=Role.RATE) if position and mark.role is Role.NEGATION else mark
        for position, marks in enumerate(stages)
        for mark in marks
    )


def in_branches(selector: Any, branches: Mapping[Any, Marks]) -> Marks:
    """The marks of stages that each act where `selector`, such as a mask, has their label."""
    if all(any(map(_is_rate_of_all, marks)) for marks in branches.values()):
        # Every leaf gets a rate, so to the stages around it this is one optimizer.
        return next(iter(branches.values()), ())
    return tuple(
        mark._replace(branch=((id(selector), label), *mark.branch))
        for label, marks in branches.items()
        for mark in marks
    )


def _is_rate_of_all(mark: Mark) -> bool:
    return mark.role is Role.RATE and not mark.branch


def check_order(marks: Marks) -> None:
    """Refuse a chain in which some leaf meets its stages in an order that cannot descend.

    Stages behind different masks are not held against each other, as they may share no leaf.
    """
    for branch in dict.fromkeys(mark.branch for mark in marks):
        met = [mark for mark in marks if branch[: len(mark.branch)] == mark.branch]
        if any(mark.role is Role.UNKNOWN_SIGN for mark in met):
            met = [mark for mark in met if mark.is_ours]
        elif any(not mark.is_ours and mark.role is not Role.SCALE for mark in met):
            met = _without_what_is_undone(met)
        # A second optimizer also brings a misplaced normalizer, but its rate is the real mistake.
        _refuse_misplaced([mark for mark in met if mark.role is Role.RATE])
        _refuse_misplaced(met)


def _without_what_is_undone(marks: list[Mark]) -> list[Mark]:
    """Leave out what a later stage makes good. Optax often keeps the sign and the size apart."""
    flips = [mark for mark in marks if mark.role in (Role.RATE, Role.NEGATION)]
    descends = len(flips) % 2 == 1
    kept = []
    for position, mark in enumerate(marks):
        later = {each.role for each in marks[position + 1 :]}
        is_flipped_back = mark.role is Role.RATE and Role.RATE in later and descends
        is_resized = mark.role is Role.NORMALIZER and Role.SCALE in later
        if not (is_flipped_back or is_resized):
            kept.append(mark)
    return kept


def _refuse_misplaced(marks: list[Mark]) -> None:
    rate = proximal = None
    for role, name, *_ in marks:
        if rate and role in _AFTER_THE_RATE:
            raise ValueError(
                f"{name} comes after the learning-rate stage {rate}: {_AFTER_THE_RATE[role]}."
            )
        if proximal and role is Role.RATE:
            raise ValueError(
                f"{proximal} comes before the learning-rate stage {name}, where it would not see "
                "the finished step. Move it to the end, or put the rate inside it."
            )
        rate = name if role is Role.RATE else rate
        proximal = name if role is Role.PROXIMAL else proximal
