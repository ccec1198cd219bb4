"""What gradx says when asked for a name that Optax 0.2.9 has and gradx does not."""

from collections.abc import Callable
from typing import NoReturn

_CALL_OPTAX = "Import it from Optax: its functions and transformations work alongside gradx's."

# Advice, and the names that it is for. Optax's state classes are recognised by their ending.
NOT_OFFERED = {
    "State is one type, gradx.State. Find a slot with gradx.tree.get(state, name).": (
        "ApplyEvery MaskedNode NamedTupleKey"
    ),
    "gradx.lookahead takes plain params, and gradx.eval_params returns the slow weights.": "LookaheadParams",
    "Use gradx.inject_hyperparams, with plain schedules.": (
        "StatefulSchedule WrappedSchedule inject_stateful_hyperparams"
    ),
    "Use gradx.optimistic_adam_v2.": "optimistic_adam",
    "Use gradx.tree.norm, which is safe already.": "safe_norm safe_root_mean_squares",
    "Use gradx.safe_increment.": "safe_int32_increment",
    "Use gradx.with_norms or gradx.snapshot.": "measure_with_ema monitor",
    "Every transformation is at the top level of gradx.": "transforms",
    _CALL_OPTAX: (
        "assignment experimental matrix_inverse_pth_root multi_normal nnls perturbations power_iteration second_order"
    ),
}


def advice(name: str) -> str | None:
    """What to do without Optax's `name`, or `None` if Optax does not have it either."""
    name = "ApplyEvery" if name.endswith("State") else name.removeprefix("tree_")
    return next((text for text, names in NOT_OFFERED.items() if name in names.split()), None)


def explain_missing(module: str) -> Callable[[str], NoReturn]:
    """A module-level `__getattr__` for one of the modules that mirror Optax's."""

    def __getattr__(name: str) -> NoReturn:
        if (remedy := advice(name)) is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        raise AttributeError(f"Optax has {name!r}, but {module} does not offer it. {remedy}")

    return __getattr__
