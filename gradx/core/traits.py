"""What the core may assume about a stage's own work. It folds these over the stages that a wrapper holds."""

import dataclasses
from typing import Any, Self


@dataclasses.dataclass(frozen=True)
class Traits:
    """Each default is the safe answer.

    Attributes:
        ignores_layout: The result is the same however the entries are divided into leaves, or into shards.
        handles_shards: It is right when each leaf is only a shard, split along `ctx.axes`.
        replayable: It honours `ctx.replay`, and emitting is cheap enough to do on a skipped step.
        key: The key of its slots in the state, if not its class's name.
        may_keep_nothing: `start` may return `None`.
        found_by_position: `state[i]` finds its slots when it is member i of a chain.
        outermost: It cannot be part of another transformation.
        real_only: A rule needs an order, and so refuses complex leaves.
        reads_updates: A scale's factor depends on the update that it multiplies.
        like_param: A matrix rule's slots that have one value for each entry, and are stored in the param's shape.
        either_way: A matrix rule treats inputs and outputs alike.
        block_size: A matrix rule wants longer sides cut into equal blocks.
        mixes_entries: One entry's gradient can move another entry, other than by scaling its step. `None` means
            that the stage is traced to find out, if a constraint needs to know.
        keeps_iterate: Its slots hold or imply a point of its own, which is right only if the params take its steps as
            they are. With `None`, it is taken to have one if its first slots depend on the params' values, or if it
            reports another point than the params.
        jumps_back: Some of its steps return toward earlier params. They may be projected, but not masked or scaled.
        isotropic: It treats all directions alike: any factor that it applies is the same for every entry.
        constrains: It keeps the params in a set, or at zero.
        constraint_mask: The leaves that it constrains, if not all that reach it.
        hides_held_gradients: It is a constraint whose optimizer gets no gradient for the entries that it holds, and
            cannot move them. That optimizer may mix entries.
        alters_steps: It is a wrapper that does not pass on the steps of the optimizer inside as they are.
        keeps_constraints: Though it alters steps, a constraint inside it still holds.
        remedy: What an error advises when it is refused with another stage, whose name fills in `{other}`.
    """

    ignores_layout: bool = False
    handles_shards: bool = False
    replayable: bool = False
    key: str | None = None
    may_keep_nothing: bool = False
    found_by_position: bool = False
    outermost: bool = False
    real_only: bool = False
    reads_updates: bool = True
    like_param: tuple[str, ...] = ()
    either_way: bool = False
    block_size: int | None = None
    mixes_entries: bool | None = None
    keeps_iterate: bool | None = None
    jumps_back: bool = False
    isotropic: bool = False
    constrains: bool = False
    constraint_mask: Any = None
    hides_held_gradients: bool = False
    alters_steps: bool = False
    keeps_constraints: bool = False
    remedy: str = "Use {other} with an optimizer such as sgd or adam."

    def but(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)


MIXING = Traits(mixes_entries=True, keeps_iterate=False)
DIAGONAL = Traits(mixes_entries=False, keeps_iterate=False)
ISOTROPIC = DIAGONAL.but(isotropic=True)
ANY_LAYOUT = DIAGONAL.but(ignores_layout=True)
ENTRYWISE = ANY_LAYOUT.but(replayable=True)
ORDERED = ENTRYWISE.but(real_only=True)
# Isotropic stages that see only entries, and those of them that are replayable too.
ONE_FACTOR = ANY_LAYOUT.but(isotropic=True)
LINEAR = ENTRYWISE.but(isotropic=True)
