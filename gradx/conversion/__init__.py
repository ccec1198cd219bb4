"""Optimizer states that Optax made, as gradx's."""

from gradx.conversion.optax_states import from_optax_state

__all__ = ["from_optax_state"]
