"""Putting weights from a folder into a model that is like the one that was trained."""

from typing import Any

import jax
import jax.numpy as jnp

from gradx.checkpoint.folder import CheckpointError
from gradx.checkpoint.trees import Mismatch, filled
from gradx.drivers.leaves import as_arrays
from gradx.drivers.models import Skeleton, Weights, split_model


class Template:
    """The `like` and `model_state` of `gradx.load`. Without them, weights stay in plain containers."""

    def __init__(self, like: Any, model_state: Any) -> None:
        like, model_state = jax.tree.map(_with_values, (like, model_state))
        self._skeleton: Skeleton | None = None
        params, buffers = None, dict[str, Any]()
        if like is not None:
            params, buffers, self._skeleton = split_model("like", like)
        self.weights = Weights(params, as_arrays(model_state, "model_state"), buffers)

    def model(self, saved: dict[str, Any], inference: bool = False, hint: str = "") -> Any:
        """The model whose `params` and `buffers` are those `saved`."""
        if self._skeleton is None:
            return jax.device_put(saved["params"])
        params, buffers = self.weights.params, self.weights.buffers
        found = self._like("like", saved, {"params": params, "buffers": buffers}, hint)
        return self._skeleton.fill(found["params"], found["buffers"], inference)

    def model_state(self, saved: dict[str, Any]) -> Any:
        if self.weights.model_state is None:
            return jax.device_put(saved.get("model_state"))
        return self._like("model_state", saved, {"model_state": self.weights.model_state})["model_state"]

    def _like(self, argument: str, saved: dict[str, Any], wanted: dict[str, Any], hint: str = "") -> Any:
        saved = {name: saved.get(name) for name in wanted}
        try:
            return jax.device_put(filled(wanted, saved, self._skeleton.untrained if self._skeleton else ()))
        except Mismatch as error:
            raise CheckpointError(
                f"{argument} is not like what was saved: at {error.path!r}, the folder has {error.there} and "
                f"{argument} has {error.here}. Pass one made as the trained one was.{hint}"
            ) from None


def _with_values(leaf: Any) -> Any:
    return jnp.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf
