"""Quicker forms of the operations that a CPU runs badly in a loop or under `vmap`: convolutions and pooling."""

from gradx.drivers.rewriting.substitution import for_cpu, rewritten

__all__ = ["for_cpu", "rewritten"]
