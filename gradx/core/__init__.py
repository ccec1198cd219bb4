"""What every transformation shares: the pytree type, the tree walk, precision, validation and state."""

from gradx.core.chain import chain
from gradx.core.context import Context, each
from gradx.core.foreign import as_stage, to_optax, with_extra_args_support
from gradx.core.inspection import eval_params, hyperparams, replace
from gradx.core.matrix import MatrixRule
from gradx.core.module import child, decay, hyper, named
from gradx.core.numerics import Decay, safe_increment
from gradx.core.pair import GradientTransformation, GradientTransformationExtraArgs
from gradx.core.roles import Role
from gradx.core.rule import At, Elementwise, PerLeaf
from gradx.core.selectors import all_but, by_path
from gradx.core.stage import Stage
from gradx.core.state import State
from gradx.core.traits import Traits
from gradx.core.types import (
    ArrayTree,
    EmptyState,
    Hyper,
    MaskOrFn,
    OptState,
    Params,
    ScalarOrSchedule,
    Schedule,
    ShouldSkipUpdateFunction,
    TransformInitFn,
    TransformUpdateExtraArgsFn,
    TransformUpdateFn,
    Updates,
)
from gradx.core.updates import apply_updates
from gradx.core.views import GaLoreDimensionNumbers, MatrixAxes, MuonDimensionNumbers, matrix_shapes

__all__ = [
    "ArrayTree",
    "At",
    "Context",
    "Decay",
    "Elementwise",
    "EmptyState",
    "GaLoreDimensionNumbers",
    "GradientTransformation",
    "GradientTransformationExtraArgs",
    "Hyper",
    "MaskOrFn",
    "MatrixAxes",
    "MatrixRule",
    "MuonDimensionNumbers",
    "OptState",
    "Params",
    "PerLeaf",
    "Role",
    "ScalarOrSchedule",
    "Schedule",
    "ShouldSkipUpdateFunction",
    "Stage",
    "State",
    "Traits",
    "TransformInitFn",
    "TransformUpdateExtraArgsFn",
    "TransformUpdateFn",
    "Updates",
    "all_but",
    "apply_updates",
    "as_stage",
    "by_path",
    "chain",
    "child",
    "decay",
    "each",
    "eval_params",
    "hyper",
    "hyperparams",
    "matrix_shapes",
    "named",
    "replace",
    "safe_increment",
    "to_optax",
    "with_extra_args_support",
]
