"""For each stateful stage that takes the same steps as Optax's, how Optax stores its state."""

import dataclasses
from collections.abc import Mapping

from gradx import optimizers, rules, wrappers
from gradx.core.pipeline import Step
from gradx.optimizers.muon import muon_momentum


@dataclasses.dataclass(frozen=True)
class Counterpart:
    """Optax's state for one stage. Each of gradx's slots is the field of the same name, unless it is `renamed`.

    Attributes:
        kind: The name of Optax's class.
        count: The field that counts steps, which gradx counts once for a whole chain.
        first_count: What that field holds before the first step.
        renamed: Optax's field, by the name of gradx's slot.
        optional: Fields that Optax may have where gradx has no slot.
    """

    kind: str
    count: str | None = "count"
    first_count: int = 0
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    optional: tuple[str, ...] = ()


# A subclass may give its slots another meaning, so only the exact type counts.
_COUNTERPARTS: dict[type, Counterpart] = {
    rules.add_noise: Counterpart("AddNoiseState"),
    rules.ema: Counterpart("EmaState"),
    rules.reduce_on_plateau: Counterpart("ReduceLROnPlateauState", None, renamed={"values_seen": "count"}),
    rules.scale_by_adadelta: Counterpart("ScaleByAdaDeltaState", None),
    rules.scale_by_adam: Counterpart("ScaleByAdamState"),
    rules.scale_by_adamax: Counterpart("ScaleByAdamState"),
    rules.scale_by_amsgrad: Counterpart("ScaleByAmsgradState"),
    rules.scale_by_belief: Counterpart("ScaleByBeliefState"),
    rules.scale_by_factored_rms: Counterpart("FactoredState", optional=("v_row", "v_col", "v")),
    rules.scale_by_lion: Counterpart("ScaleByLionState"),
    rules.scale_by_novograd: Counterpart("ScaleByNovogradState"),
    rules.scale_by_optimistic_gradient: Counterpart(
        "ScaleByOptimisticGradientState", None, optional=("is_initial_step",)
    ),
    rules.scale_by_radam: Counterpart("ScaleByAdamState"),
    rules.scale_by_rms: Counterpart("ScaleByRmsState", None),
    rules.scale_by_rss: Counterpart("ScaleByRssState", None),
    rules.scale_by_sm3: Counterpart("ScaleBySM3State", None),
    rules.scale_by_stddev: Counterpart("ScaleByRStdDevState", None),
    rules.scale_by_yogi: Counterpart("ScaleByAdamState"),
    rules.trace: Counterpart("TraceState", None),
    rules.zero_nans: Counterpart("ZeroNansState", None),
    muon_momentum: Counterpart("MuonState", optional=("ns_coeffs",)),
    optimizers.scale_by_ademamix: Counterpart("ScaleByAdemamixState", optional=("count_m2",)),
    optimizers.scale_by_adopt: Counterpart("ScaleByAdamState"),
    optimizers.scale_by_cocob: Counterpart("COCOBState", None),
    optimizers.scale_by_madgrad: Counterpart("MadgradState"),
    optimizers.scale_by_simplified_ademamix: Counterpart("ScaleBySimplifiedAdEMAMixState", "t"),
    # Optax weighs each gradient as 1.
    wrappers.MultiSteps: Counterpart("MultiStepsState", None, renamed={"acc_weight": "mini_step"}),
    wrappers.apply_every: Counterpart("ApplyEvery", None, renamed={"phase": "count"}),
    wrappers.apply_if_finite: Counterpart("ApplyIfFiniteState", None),
    wrappers.conditionally_mask: Counterpart("ConditionallyMaskState", "step"),
    wrappers.conditionally_transform: Counterpart("ConditionallyTransformState", "step"),
    wrappers.schedule_free: Counterpart("ScheduleFreeState", "step_count", first_count=1),
}


def counterpart_of(stage: Step) -> Counterpart | None:
    """`None` if Optax has no such stage, keeps something else for it, or takes other steps."""
    found = _COUNTERPARTS.get(type(stage))
    if found and isinstance(stage, rules.scale_by_rms) and stage.bias_correction:
        return Counterpart(found.kind.removesuffix("State") + "WithCountState")
    return found
