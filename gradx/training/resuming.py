"""Saving a `fit` to its folder, and carrying on from what that holds."""

from typing import Any

from gradx.training.host_loop import HostLoop


def checkpointing(
    loop: HostLoop, data: Any, validation: Any, path: Any, every: int | None, anyway: bool
) -> Any:
    raise NotImplementedError
