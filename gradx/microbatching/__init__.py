"""Evaluating a function on a few rows of its batch at a time, to save memory."""

from gradx.microbatching.accumulators import AccumulationType, Accumulator
from gradx.microbatching.loop import microbatch, reshape_batch_axis
from gradx.microbatching.mapping import micro_grad, micro_vmap

__all__ = ["AccumulationType", "Accumulator", "micro_grad", "micro_vmap", "microbatch", "reshape_batch_axis"]
