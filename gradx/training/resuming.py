"""Describing a `fit` to its folder, and carrying on from what that holds."""

import collections
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradx.drivers import descriptions, fingerprints, format_1, outlines
from gradx.drivers.arguments import key_words
from gradx.drivers.data import Dataset, as_tree, shape_of
from gradx.drivers.folder import CheckpointError, Folder
from gradx.drivers.jaxprs import coarsest_precision
from gradx.drivers.leaves import Flat, digest, is_key
from gradx.drivers.models import Weights
from gradx.drivers.objective import Carry
from gradx.drivers.scoring import Goal
from gradx.training import snapshots
from gradx.training.evaluation import weights_of
from gradx.training.logbook import Log, Logbook
from gradx.training.plan import Point, Scored
from gradx.training.run import Best
from gradx.training.trainer import Trainer

_REPLAYED_STEPS = 8


def resume(
    trainer: Trainer, folder: Folder, data: Any, batch_size: int | None, key: jax.Array, end: int
) -> None:
    """Saves to `folder` from now on, and carries on from what it holds. `data` is a Dataset or an iterable."""
    plan, (first, carry, _, _) = trainer.plan, trainer.at
    if plan.periods.evaluate:
        trainer.at = trainer.at._replace(scored=Scored(np.float64(np.nan), carry.weights))
    options = {
        "key": key_words(key).tolist(),
        "batch_size": batch_size,
        "the first step": first,
        "evaluate_every": plan.periods.evaluate,
        "patience": plan.stopping and plan.stopping.patience,
        "min_delta": [float(plan.stopping.min_delta if plan.stopping else 0)],
        **vars(plan.goal),
    }
    folder.assume(vars(Goal()))
    study = _describe(trainer, data, key, folder.saved_study) | options
    old = options | _describe_as_format_1(trainer, data, folder.saved_study) if folder.version == 1 else None
    status = None
    if (arrays := folder.load(study, old)) is not None:
        like = snapshots.as_tree(trainer.at, trainer.history.until(first))
        named = outlines.named(arrays)
        saved = _from_format_1(trainer, folder, dict(named), like, data) if old else _by_name(named, like)
        at, history = _restored(saved, like, first)
        if at.step > end:
            raise CheckpointError(
                f"checkpoint_dir {str(folder.path)!r} holds a run of {at.step - first} steps, but steps is "
                f"{end - first}. It has been left untouched. Raise steps, or pass another folder."
            )
        _require_same_evaluate(trainer, folder, at)
        if at.step < end or trainer.refreshes:
            trainer.loop.skip(at.step - first)
        trainer.resume(at, history)
        status = (outlines.notes_in(arrays) or {}).get("status")
    trainer.keeper = snapshots.Keeper(folder, trainer.snapshot, (trainer.at.step, status))


def _by_name(named: list[tuple[str, np.ndarray]], like: dict[str, Any]) -> dict[str, Any]:
    """The saved arrays in a tree `like` this. Only the folder knows the names of the scores."""
    found = collections.defaultdict[str, Any](collections.deque)
    for name, array in named:
        found[name].append(array)
    prefix = "evaluations/"
    scores = {name.removeprefix(prefix): 0.0 for name in found if name.startswith(prefix)}
    layout = Flat(like | {"readings": {}, "evaluations": jax.tree.map(np.float32, scores or 0.0)})
    saved = layout.unflatten([found[name].popleft() for name in layout.names])
    return saved | {
        "readings": {
            name: found[f"readings/{name}"][0] for name in like["readings"] if f"readings/{name}" in found
        }
    }


def _describe(trainer: Trainer, data: Any, key: jax.Array, saved: dict[str, Any]) -> dict[str, Any]:
    plan, (first, carry, _, _), batch = trainer.plan, trainer.at, trainer.loop.first_batch()
    described: dict[str, Any] = {}
    if not isinstance(data, Dataset):
        # A loader may shuffle, so the loss is tried on a made-up batch, of the shapes that were saved.
        structure: Any
        leaves, structure = jax.tree.flatten(jax.tree.map(shape_of, batch))
        described["batch"] = [{"axes": leaf.ndim, "type": str(leaf.dtype)} for leaf in leaves]
        is_alike = saved.get("batch") == described["batch"]
        shapes = described["batch shapes"] = (
            saved["batch shapes"] if is_alike else [[*x.shape] for x in leaves]
        )
        ones = [
            (jnp.zeros if is_key(leaf) else np.ones)(shape, leaf.dtype)
            for shape, leaf in zip(shapes, leaves, strict=True)
        ]
        batch = fingerprints.displaced(structure.unflatten(ones), relative=0.2)
    inputs = [(None, weights, batch, key) for weights in descriptions.at_two_points(carry.weights)]
    return described | {
        "loss_fn": descriptions.of_loss(lambda _: plan.objective, inputs),
        "the optimizer": descriptions.of_optimizer(lambda _: plan.tx, [None], carry.params, plan.tx),
        "the first params": fingerprints.of_arrays(carry.weights),
        "the first state": fingerprints.of_arrays(carry.opt_state) if first else [],
        "the shapes of the params and state": Flat(carry).describe(),
        "data": _of_data(data),
    }


def _of_data(data: Any) -> Any:
    if isinstance(data, Dataset):
        return descriptions.of_dataset(data)
    if not isinstance(data, list):
        return "an iterable"
    batches = [jax.tree.leaves(as_tree("A batch of data", batch)) for batch in data]
    columns = (np.concatenate(column, axis=None) for column in zip(*batches, strict=False))
    shapes = str([[leaf.shape for leaf in batch] for batch in batches])
    return [digest(shapes), *map(fingerprints.of_arrays, columns)]


def _restored(saved: dict[str, Any], like: dict[str, Any], first: int) -> tuple[Point, Logbook]:
    names = "carry", "best", "scored"
    carry, best, scored = jax.tree.map(
        _place_like, *([tree[name] for name in names] for tree in (saved, like))
    )
    # An older folder has no readings.
    unknown = {
        name: np.full(len(saved["losses"]), np.nan, like.dtype) for name, like in like["readings"].items()
    }
    history = Logbook(first, Log(saved["losses"], saved["metrics"], unknown | saved["readings"]))
    for place, step in enumerate(saved["evaluation_steps"].tolist()):
        history.add_evaluation(
            step, jax.tree.map(lambda column, place=place: float(column[place]), saved["evaluations"])
        )
    scored = scored and Scored(scored["evaluation"], Weights(**scored["weights"]))
    return Point(int(saved["step"]), Carry(**carry), best and Best(**best), scored), history


def _place_like(saved: Any, like: Any) -> Any:
    if not isinstance(like, jax.Array):
        return saved[()]
    return jax.device_put(saved, like.sharding if like.committed else None)


def _require_same_evaluate(trainer: Trainer, folder: Folder, at: Point) -> None:
    """`evaluate` is any Python function, so it is known by what it gives for weights that it has scored before."""

    def total(weights: Weights) -> float:
        return np.sum(jax.tree.leaves(trainer.scores(weights)))

    def monitored(weights: Weights) -> float:
        return trainer.plan.goal.required(trainer.scores(weights))

    known = {at.scored.evaluation: (total, at.scored.weights)} if at.scored else {}
    if at.best:
        known[at.best.evaluation] = monitored, weights_of(at.best)
    # An accelerator multiplies matrices with fewer digits.
    moved = folder.saved_study["loss_fn"].get("backend") != jax.default_backend()
    for saved, (score, weights) in known.items():
        precision = coarsest_precision(leaf.dtype for leaf in jax.tree.leaves(weights))
        slack = max(2e-3 if moved else 3e-5, 4 * precision) * abs(saved)
        if not np.isfinite(saved) or abs((now := score(weights)) - saved) <= slack:
            continue
        shaken = score(
            weights._replace(params=fingerprints.displaced(weights.params, relative=10 * precision))
        )
        # One that draws random numbers or keeps a state cannot be compared.
        if score(weights) == now and not abs(now - saved) <= 4 * abs(shaken - now):
            folder.require_same(["evaluate"])


def _describe_as_format_1(trainer: Trainer, data: Any, saved: dict[str, Any]) -> dict[str, Any]:
    return {
        "the optimizer": format_1.of_optimizer(trainer.plan.tx, saved["the optimizer"]),
        "data": format_1.digest_of_arrays(data.arrays) if isinstance(data, Dataset) else "an iterable",
    }


def _from_format_1(
    trainer: Trainer, folder: Folder, named: dict[str, np.ndarray], like: dict[str, Any], data: Any
) -> dict[str, Any]:
    """Its description of a function held for one version of JAX and gradx. The run's first losses stand in for it."""
    plan, (first, carry, _, _) = trainer.plan, trainer.at
    if like["best"]:
        named["best/to_beat"] = named["best/evaluation"]
    saved: dict[str, Any] = (
        like
        | {"readings": {}}
        | {name: named.pop(name) for name in ("step", "losses", "evaluations", "evaluation_steps")}
    )
    metrics = Flat({"metrics": like["metrics"]})
    try:
        saved |= metrics.unflatten([named.pop(name) for name in metrics.names])
        saved |= format_1.transplant(
            named, {name: like[name] for name in ("carry", "best")}, plan.objective.skeleton.untrained
        )
    except KeyError as error:
        raise folder.refusal(f"holds a different study: only one of them has {error}") from None

    repeats = format_1.repeats(plan.tx, plan.objective, carry)
    steps = min(int(saved["step"]) - first, _REPLAYED_STEPS if repeats else 1)
    if isinstance(data, Dataset | list) and (again := trainer.loop.advance(carry, first, first + steps)):
        is_same = format_1.is_close(saved["losses"][: len(again.log.losses)], again.log.losses, carry)
        folder.require_same([] if is_same else ["loss_fn, the optimizer, the data or the first params"])
    if (best := saved["best"]) and best["step"] >= 0 and not format_1.scores_alike(plan.objective, carry):
        evaluation = np.float64(plan.goal.required(trainer.scores(jax.device_put(weights_of(Best(**best))))))
        saved["best"] = best | {"evaluation": evaluation, "to_beat": evaluation}
    return saved
