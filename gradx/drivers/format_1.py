"""Reading folders of format 1, and states of the same release, in which every number of a model was a param."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.core import Stage, precision
from gradx.core.extras import require
from gradx.core.foreign import Foreign
from gradx.drivers.leaves import Flat, digest, leaf_name
from gradx.drivers.objective import Carry, Objective


def read_arrays(snapshot: Path, entries: list[dict[str, Any]]) -> Iterator[np.ndarray]:
    """The arrays of an Orbax snapshot. Orbax itself reads brackets in a path as a pattern, so its store is used."""
    tensorstore = require("tensorstore", "checkpoint")
    store = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{snapshot}/"}}
    for index, entry in enumerate(entries):
        if 0 in entry["shape"]:
            yield np.zeros(entry["shape"], jnp.dtype(entry["dtype"]))
        else:
            spec = {"driver": "zarr", "kvstore": store | {"path": f"{index}/"}}
            yield np.asarray(tensorstore.open(spec, read=True).result().read().result())


def digest_of_arrays(tree: Any) -> str:
    layout = Flat(tree)
    return digest(str(layout.describe()), *map(np.asarray, layout.flatten(tree)))


def of_optimizer(tx: Stage, saved: dict[str, Any]) -> dict[str, Any]:
    """What `tx` has in the places of the `saved` optimizer's numbers."""
    ours = {leaf_name(path): repr(np.asarray(leaf).tolist()) for path, leaf in jax.tree.leaves_with_path(tx)}
    return {"values": {name: ours.get(name) for name in saved["values"]}}


def scores_alike(objective: Objective, carry: Carry) -> bool:
    """Whether a model was evaluated as it is now, which holds unless it has a mode."""
    modes: Any = (jax.tree.flatten(objective.model(carry.weights, inference)) for inference in (False, True))
    (ours, our_structure), (theirs, their_structure) = modes
    return our_structure == their_structure and not any(
        a is not b for a, b in zip(ours, theirs, strict=True) if isinstance(a, bool)
    )


def repeats(tx: Stage, objective: Objective, carry: Carry) -> bool:
    """Whether its first steps come out as they did. Matrix methods amplify rounding, and some faults were mended."""
    return (
        all(stage.traits.ignores_layout or isinstance(stage, Foreign) for stage in tx.pipeline.descendants())
        and "check_every" not in tx.needs
        and not objective.skeleton.untrained
        and not _is_narrow(carry)
    )


def is_close(saved: Any, current: Any, carry: Carry, slack: float = 1e-3) -> bool:
    """Whether results of the current study are those that were saved, up to rounding."""
    size = np.abs(saved).max(initial=0, where=np.isfinite(saved))
    return np.allclose(
        saved, current, rtol=0, atol=size * (5e-2 if _is_narrow(carry) else slack), equal_nan=True
    )


def _is_narrow(carry: Carry) -> bool:
    return any(precision.is_narrow(leaf.dtype) for leaf in jax.tree.leaves(carry.params))


def transplant(saved: Mapping[str, Any], like: Any, untrained: tuple[str, ...]) -> Any:
    """A tree `like` this one, with the `saved` leaves of the same names. A KeyError names one that has no partner.

    Buffers are found among the params, and slots for what is no longer trained are dropped. A 16-bit param's carry
    may be missing: from zero, it catches up with the param at the next step.
    """
    layout, leaves = Flat(like), []
    dropped = tuple(f"/{name}" for name in untrained)
    if strays := [name for name in saved.keys() - set(layout.names) if not name.endswith(dropped)]:
        raise KeyError(min(strays))
    for name, shape in zip(layout.names, layout.shapes, strict=True):
        found = saved.get(name, saved.get(name.replace("buffers/", "params/", 1)))
        if found is None and "opt_state/carry" in name:
            found = np.zeros(shape.shape, shape.dtype)
        if found is None or (found.shape, found.dtype) != (shape.shape, shape.dtype):
            raise KeyError(name)
        leaves.append(found)
    return layout.unflatten(leaves)
