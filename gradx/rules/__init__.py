"""The arithmetic: single stages, each of which does one thing to the updates."""

from gradx.rules.adam import (
    scale_by_adam,
    scale_by_adamax,
    scale_by_adan,
    scale_by_amsgrad,
    scale_by_belief,
    scale_by_radam,
    scale_by_yogi,
)
from gradx.rules.clipping import (
    adaptive_grad_clip,
    clip,
    clip_by_block_rms,
    clip_by_global_norm,
    per_example_global_norm_clip,
    per_example_layer_norm_clip,
    zero_nans,
)
from gradx.rules.distance import scale_by_distance_over_gradients
from gradx.rules.factored import scale_by_factored_rms, scale_by_sm3
from gradx.rules.functions import snapshot, stateless, stateless_with_tree_map
from gradx.rules.layerwise import (
    normalize_by_update_norm,
    scale_by_novograd,
    scale_by_param_block_norm,
    scale_by_param_block_rms,
    scale_by_polyak,
    scale_by_trust_ratio,
)
from gradx.rules.momentum import ema, scale_by_lion, scale_by_optimistic_gradient, scale_by_rprop, trace
from gradx.rules.noise import add_noise
from gradx.rules.plateau import reduce_on_plateau
from gradx.rules.privacy import differentially_private_aggregate
from gradx.rules.rms import scale_by_adadelta, scale_by_rms, scale_by_rss, scale_by_stddev
from gradx.rules.scaling import (
    centralize,
    identity,
    keep_params_nonnegative,
    scale,
    scale_by_learning_rate,
    scale_by_schedule,
    scale_by_sign,
    set_to_zero,
)
from gradx.rules.weight_decay import add_decayed_weights

__all__ = [
    "adaptive_grad_clip",
    "add_decayed_weights",
    "add_noise",
    "centralize",
    "clip",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "differentially_private_aggregate",
    "ema",
    "identity",
    "keep_params_nonnegative",
    "normalize_by_update_norm",
    "per_example_global_norm_clip",
    "per_example_layer_norm_clip",
    "reduce_on_plateau",
    "scale",
    "scale_by_adadelta",
    "scale_by_adam",
    "scale_by_adamax",
    "scale_by_adan",
    "scale_by_amsgrad",
    "scale_by_belief",
    "scale_by_distance_over_gradients",
    "scale_by_factored_rms",
    "scale_by_learning_rate",
    "scale_by_lion",
    "scale_by_novograd",
    "scale_by_optimistic_gradient",
    "scale_by_param_block_norm",
    "scale_by_param_block_rms",
    "scale_by_polyak",
    "scale_by_radam",
    "scale_by_rms",
    "scale_by_rprop",
    "scale_by_rss",
    "scale_by_schedule",
    "scale_by_sign",
    "scale_by_sm3",
    "scale_by_stddev",
    "scale_by_trust_ratio",
    "scale_by_yogi",
    "set_to_zero",
    "snapshot",
    "stateless",
    "stateless_with_tree_map",
    "trace",
    "zero_nans",
]
