"""Checks of the options of `fit` that depend on each other."""

from typing import Any

from gradx.drivers.arguments import optional_whole, require_function


def refuse_host_options(**options: Any) -> None:
    """Each option is given with whether it was used."""
    remedies = {
        "patience": "Choose a step from run.evaluations afterwards",
        "callback": "Read run.losses and run.metrics afterwards",
        "checkpoint_dir": "Save the result, or use gradx.sweep",
        "progress": "Leave it out",
        "mesh": "Shard the arguments of your jit instead",
        "data": "Pass arrays and batch_size",
        "validation": "Pass arrays",
    }
    for name in filter(options.get, options):
        what = f"an iterable as {name}" if name in ("data", "validation") else name
        raise TypeError(
            f"Under jit, vmap or grad, fit cannot take {what}, which needs the host. {remedies[name]}."
        )


def require_companions(**given: Any) -> None:
    """Raises for an option that is given without the one that it serves."""
    for name in ("evaluate_every", "callback_every", "checkpoint_every"):
        optional_whole(name, given[name])
    for name, needed in [
        ("evaluate_every", ("evaluate", "validation")),
        ("monitor", ("evaluate", "validation")),
        ("maximize", ("evaluate", "validation")),
        ("callback_every", ("callback",)),
        ("checkpoint_every", ("checkpoint_dir",)),
    ]:
        if given[name] and all(given[other] is None for other in needed):
            raise ValueError(f"{name} has no effect without {' or '.join(needed)}. Pass {needed[0]} too.")
    for name, usage in [("evaluate", "evaluate(params)"), ("callback", "callback(report)")]:
        if given[name] is not None:
            require_function(name, given[name], usage)
