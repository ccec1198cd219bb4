"""Which leaves are given a step size. That decides who gets a carry, and catches a half-masked optimizer."""

import enum
import functools
from collections.abc import Hashable
from typing import TypeAlias

from gradx.core.context import Context
from gradx.core.layout import show_paths


class Role(enum.Enum):
    """What a stage does to the size of the step. A `Stage` says so with its method `role`.

    Attributes:
        SETS_STEP: It turns a direction into a step downhill, as a learning rate does.
        MAY_SET_STEP: It scales by a value whose sign is not known yet.
        UNKNOWN: It is a user's function of the updates.
        FOREIGN: It is someone else's transformation.
        HOLDS_STILL: It keeps its leaves from moving.
        MAXIMIZES: It turns the gradient round, so that a later step goes uphill.
    """

    SETS_STEP = enum.auto()
    MAY_SET_STEP = enum.auto()  # It scales by a value whose sign is not known yet.
    UNKNOWN = enum.auto()  # It is a user's function of the updates.
    FOREIGN = enum.auto()  # It is someone else's transformation.
    HOLDS_STILL = enum.auto()
    MAXIMIZES = enum.auto()  # It turns the gradient round, so that a later step goes uphill.


DOUBTFUL = Role.MAY_SET_STEP, Role.UNKNOWN, Role.FOREIGN

# The role of each stage that one leaf passes through, and that stage's place in the whole transformation.
Roles: TypeAlias = frozenset[tuple[Role | None, tuple[Hashable, ...]]]


@functools.lru_cache(maxsize=1024)
def placed(roles: Roles, place: Hashable) -> Roles:
    """A member's roles, as the chain or partition that holds it at `place` sees them."""
    return frozenset({(None, (place,)), *((role, (place, *inner)) for role, inner in roles)})


def has_role(roles: Roles, *wanted: Role) -> bool:
    """Whether any of a leaf's stages has one of the `wanted` roles."""
    return any(role in wanted for role, _ in roles)


def check_coverage(roles: list[Roles], ctx: Context) -> None:
    """Raise if some leaves get a step size while others would get their raw gradient, and climb."""
    stepped = frozenset().union(*(leaf for leaf in roles if has_role(leaf, Role.SETS_STEP)))
    if not stepped:
        return
    # A doubtful stage may be some leaf's optimizer, unless it also acts on leaves that have another.
    uphill = [
        index
        for index, leaf in enumerate(roles)
        if ctx.like[index] is not None
        and not has_role(leaf, Role.SETS_STEP, Role.HOLDS_STILL)
        and not has_role(leaf - stepped, *DOUBTFUL)
    ]
    if uphill:
        raise ValueError(
            f"No stage gives a step size to {show_paths(ctx.layout.paths[index] for index in uphill)}, so the "
            "raw gradient would be added there, moving uphill: masked passes the leaves that it excludes "
            "through unchanged. Use gradx.frozen(tx, selector) to hold them still, or gradx.partition to give "
            "them an optimizer of their own."
        )
