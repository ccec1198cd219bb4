"""Transformations of transformations."""

from gradx.wrappers.accumulation import MultiSteps, apply_every, skip_large_updates, skip_not_finite
from gradx.wrappers.averaging import averaged, lookahead
from gradx.wrappers.base import Wrapper
from gradx.wrappers.cautious import cautious, cautious_weight_decay
from gradx.wrappers.distribution import abstract_state, shard_state
from gradx.wrappers.flattening import flatten
from gradx.wrappers.groups import multi_transform, named_chain, partition
from gradx.wrappers.injection import inject_hyperparams
from gradx.wrappers.loss_scaling import loss_scaled
from gradx.wrappers.masking import freeze, frozen, masked, selective_transform, train_only
from gradx.wrappers.mechanic import mechanize
from gradx.wrappers.monitoring import with_norms
from gradx.wrappers.packing import packed
from gradx.wrappers.projecting import projected
from gradx.wrappers.proximal import proximal_l1
from gradx.wrappers.quantized import quantized
from gradx.wrappers.rates import layerwise_decay, scale_by_path
from gradx.wrappers.sam import normalize, sam
from gradx.wrappers.schedule_free import schedule_free, schedule_free_eval_params
from gradx.wrappers.skipping import apply_if_finite, conditionally_mask, conditionally_transform
from gradx.wrappers.splitting import split_real_and_imaginary

__all__ = [
    "MultiSteps",
    "Wrapper",
    "abstract_state",
    "apply_every",
    "apply_if_finite",
    "averaged",
    "cautious",
    "cautious_weight_decay",
    "conditionally_mask",
    "conditionally_transform",
    "flatten",
    "freeze",
    "frozen",
    "inject_hyperparams",
    "layerwise_decay",
    "lookahead",
    "loss_scaled",
    "masked",
    "mechanize",
    "multi_transform",
    "named_chain",
    "normalize",
    "packed",
    "partition",
    "projected",
    "proximal_l1",
    "quantized",
    "sam",
    "scale_by_path",
    "schedule_free",
    "schedule_free_eval_params",
    "selective_transform",
    "shard_state",
    "skip_large_updates",
    "skip_not_finite",
    "split_real_and_imaginary",
    "train_only",
    "with_norms",
]
