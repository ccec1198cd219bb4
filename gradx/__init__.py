"""Gradient transformations for JAX, with compiled training loops and sweeps."""

import importlib
from typing import TYPE_CHECKING, Any

from gradx import contrib, losses, microbatching, projections, schedules, tree, tree_utils, vocabulary
from gradx.conversion import *
from gradx.core import *
from gradx.core import numerics
from gradx.loading import *
from gradx.losses import *
from gradx.microbatching import microbatch
from gradx.optimizers import *
from gradx.rules import *
from gradx.schedules import *
from gradx.solvers import *
from gradx.sweeps import *
from gradx.tracking import *
from gradx.training import *
from gradx.unpickling import *
from gradx.wrappers import *

__all__ = [  # noqa: RUF022
    # Namespaces
    "contrib", "conventions", "losses", "numerics", "projections", "schedules", "tree", "tree_utils",
    "microbatching",
    # Steps, state and your own stages
    "ArrayTree", "At", "Context", "Decay", "Elementwise", "EmptyState", "GaLoreDimensionNumbers",
    "GradientTransformation", "GradientTransformationExtraArgs", "Hyper", "MaskOrFn", "MatrixAxes", "MatrixRule",
    "MuonDimensionNumbers", "OptState", "Params", "PerLeaf", "Role", "ScalarOrSchedule", "Schedule",
    "ShouldSkipUpdateFunction", "Stage", "State", "Traits", "TransformInitFn", "TransformUpdateExtraArgsFn",
    "TransformUpdateFn", "Updates", "apply_updates", "as_stage", "by_path", "chain", "child", "decay", "each",
    "eval_params", "hyper", "hyperparams", "matrix_shapes", "named", "replace", "safe_increment", "to_optax",
    "from_optax_state", "unpickle", "with_extra_args_support",
    # Optimizers
    "acprop", "adabelief", "adadelta", "adafactor", "adagrad", "adam", "adam_atan2", "adamax", "adamaxw", "adamw",
    "adan", "ademamix", "adopt", "amsgrad", "cocob", "dadapt_adamw", "dog", "dowg", "fromage", "galore",
    "hutchinson_estimator_diag_hessian", "kron", "lamb", "lars", "lion", "madgrad", "mars", "momo", "momo_adam",
    "muon", "nadam", "nadamw", "noisy_sgd", "normuon", "novograd", "optimistic_adam_v2",
    "optimistic_gradient_descent", "orthogonalize", "polyak_sgd", "prodigy", "radam", "rmsprop", "rprop",
    "scale_by_acprop", "scale_by_adam_atan2", "scale_by_ademamix", "scale_by_adopt", "scale_by_cocob",
    "scale_by_galore", "scale_by_kron", "scale_by_madgrad", "scale_by_mars", "scale_by_muon", "scale_by_neuron_rms",
    "scale_by_shampoo", "scale_by_simplified_ademamix", "scale_by_soap", "schedule_free_adamw", "schedule_free_sgd",
    "sgd", "shampoo", "sign_sgd", "signum", "simplified_ademamix", "sm3", "soap", "sophia", "yogi",
    # Rules
    "adaptive_grad_clip", "add_decayed_weights", "add_noise", "centralize", "clip", "clip_by_block_rms",
    "clip_by_global_norm", "ema", "identity", "keep_params_nonnegative", "normalize_by_update_norm",
    "per_example_global_norm_clip", "reduce_on_plateau", "scale", "scale_by_adadelta", "scale_by_adam",
    "scale_by_adamax", "scale_by_adan", "scale_by_amsgrad", "scale_by_belief", "scale_by_distance_over_gradients",
    "scale_by_factored_rms", "scale_by_learning_rate", "scale_by_lion", "scale_by_novograd",
    "scale_by_optimistic_gradient", "scale_by_param_block_norm", "scale_by_param_block_rms", "scale_by_polyak",
    "scale_by_radam", "scale_by_rms", "scale_by_rprop", "scale_by_rss", "scale_by_schedule", "scale_by_sign",
    "scale_by_sm3", "scale_by_stddev", "scale_by_trust_ratio", "scale_by_yogi", "set_to_zero", "snapshot",
    "stateless", "stateless_with_tree_map", "trace", "zero_nans",
    # Wrappers
    "MultiSteps", "Wrapper", "abstract_state", "apply_every", "apply_if_finite", "averaged", "cautious",
    "all_but", "cautious_weight_decay", "conditionally_mask", "conditionally_transform", "flatten", "freeze",
    "frozen", "inject_hyperparams", "layerwise_decay", "lookahead", "loss_scaled", "masked", "mechanize",
    "multi_transform", "named_chain", "normalize", "packed", "partition", "projected", "proximal_l1", "quantized",
    "sam", "scale_by_path", "schedule_free", "schedule_free_eval_params", "selective_transform", "shard_state",
    "skip_large_updates", "skip_not_finite", "split_real_and_imaginary", "train_only", "with_norms",
    # Schedules
    "constant_schedule", "cosine_decay_schedule", "cosine_onecycle_schedule", "exponential_decay", "join_schedules",
    "linear_onecycle_schedule", "linear_schedule", "piecewise_constant_schedule", "piecewise_interpolate_schedule",
    "polynomial_schedule", "sgdr_schedule", "warmup_constant_schedule", "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule", "warmup_stable_decay_schedule",
    # Losses
    "cosine_distance", "cosine_similarity", "ctc_loss", "hinge_loss", "huber_loss", "kl_divergence", "l2_loss",
    "log_cosh", "ntxent", "sigmoid_binary_cross_entropy", "sigmoid_focal_loss", "smooth_labels",
    "softmax_cross_entropy", "softmax_cross_entropy_with_integer_labels", "squared_error",
    "binary_dice_loss", "convex_kl_divergence", "ctc_loss_with_forward_probs", "dice_loss",
    "generalized_kl_divergence", "kl_divergence_with_log_targets", "make_fenchel_young_loss",
    "multiclass_generalized_dice_loss", "multiclass_hinge_loss", "multiclass_perceptron_loss",
    "multiclass_sparsemax_loss", "perceptron_loss", "poly_loss_cross_entropy", "ranking_softmax_loss",
    "safe_softmax_cross_entropy", "sparsemax_loss", "triplet_margin_loss",
    # Private training and microbatches
    "differentially_private_aggregate", "dpsgd", "microbatch", "per_example_layer_norm_clip",
    # Helpers for training scripts
    "bias_correction", "global_norm", "incremental_update", "init_empty_state", "periodic_update", "scale_gradient",
    "tree_map_params", "update_infinity_moment", "update_moment", "update_moment_per_elem_norm",
    # Drivers
    "BacktrackingLinesearchInfo", "CheckpointError", "FitState", "GroupWinner", "Interrupted", "Lead",
    "NoWinnerError", "RangeTest", "Report", "Run", "Solution", "Space", "Status", "SweepResult", "Trial",
    "TrialReport", "Winner", "ZoomLinesearchInfo", "barzilai_borwein", "bfgs", "choice", "conjugate_gradient", "fit",
    "grid", "halving", "integer", "lbfgs", "learning_rate_range_test", "load", "log_uniform", "map_trials",
    "minimize", "population", "sample", "scale_by_backtracking_linesearch", "scale_by_barzilai_borwein",
    "scale_by_bfgs", "scale_by_conjugate_gradient", "scale_by_lbfgs", "scale_by_zoom_linesearch", "search", "sweep",
    "tune", "uniform", "value_and_grad_from_state",
]  # fmt: skip

if TYPE_CHECKING:  # A module-level `__getattr__` would make every misspelt name pass.
    from gradx import conventions, plot, testing
else:

    def __getattr__(name: str) -> Any:
        if name in ("conventions", "plot", "testing"):  # Imported on first use, to keep `import gradx` quick.
            return importlib.import_module(f"gradx.{name}")
        return vocabulary.explain_missing(__name__)(name)
