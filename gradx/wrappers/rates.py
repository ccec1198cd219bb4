"""Different rates for different leaves, with one optimizer and one state."""

from collections.abc import Mapping, Sequence

from gradx.core.context import Context, each
from gradx.core.module import hyper, named
from gradx.core.ranges import UNIT
from gradx.core.rule import At, Elementwise
from gradx.core.selectors import by_path
from gradx.core.stage import Stage
from gradx.core.traits import DIAGONAL
from gradx.core.types import Array, Hyper, Leaves, ScalarOrSchedule
from gradx.rules.scaling import identity
from gradx.wrappers.groups import partition


class _multiply(Elementwise):
    multiplier: Hyper = hyper()

    def emit(self, grad: Array, slots: None, at: At) -> Array:
        return grad * self.multiplier


def scale_by_path(multipliers: Mapping[str, ScalarOrSchedule]) -> Stage:
    """Multiply each leaf's update by the factor of the first glob that matches its path, if any does.

    After an optimizer, this gives groups their own rates: `chain(adamw(1e-3), scale_by_path({"encoder/*": 0.1}))`.
    Each factor is a hyperparameter, named by its glob.

    Args:
        multipliers: A number or a schedule for each path glob. Put narrow globs first; `*` crosses `/`.
    """
    groups: dict[int, Stage] = {
        index: _multiply(named(*pair)) for index, pair in enumerate(multipliers.items())
    }
    labels = by_path({glob: index for index, glob in enumerate(multipliers)}, default=-1)
    return partition(groups | {-1: identity()}, labels)


class layerwise_decay(Stage):
    """Lower the rate by the factor `layer_decay` for each layer below the top (Clark et al., 2020).

    It goes after the optimizer. The last layer's updates are multiplied by `layer_decay`, the one before by
    its square, and leaves in no layer, such as the head, by 1.

    Args:
        layer_decay: The ratio of each layer's rate to the next one's. To fine-tune, try 0.65 to 0.9.
        layers: A path glob for each layer, from the input up, such as `["embed/*", "block_0/*",
            "block_1/*"]`.
    """

    layer_decay: Hyper = hyper(within=UNIT)
    layers: Sequence[str] = ()

    traits = DIAGONAL.but(replayable=True, handles_shards=True)

    def validate(self) -> None:
        if isinstance(self.layers, str):
            raise TypeError(
                f"layerwise_decay: layers must be a list of globs, but is the string {self.layers!r}."
            )
        if not self.layers:
            raise ValueError("layerwise_decay: layers is empty. Give a path glob for each layer.")
        self.assign(layers=tuple(self.layers))

    def step(self, updates: Leaves, slots: None, ctx: Context) -> tuple[Leaves, None]:
        labels = by_path(
            {glob: len(self.layers) - index for index, glob in enumerate(self.layers)}, default=0
        )
        depths = labels.labels(ctx.layout, [True] * len(updates))
        factor = self.resolved(ctx.count, ctx.dtype).layer_decay
        return each(
            lambda update, depth: update * (factor**depth).astype(update.dtype), updates, depths
        ), None
