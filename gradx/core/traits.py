"""What the core may assume about a stage's own work. It folds these over the stages that a wrapper holds."""

import dataclasses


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


ANY_LAYOUT = Traits(ignores_layout=True)
ENTRYWISE = Traits(ignores_layout=True, replayable=True)
ORDERED = Traits(ignores_layout=True, replayable=True, real_only=True)
