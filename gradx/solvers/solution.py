"""What `minimize` returns."""

import dataclasses
import enum
from typing import Any

import jax

from gradx.core.ranges import is_traced
from gradx.core.types import Array, Params


class Status(enum.IntEnum):
    """Why `minimize` stopped. It prints as its name in lower case.

    Attributes:
        CONVERGED: The point passed the test for a minimum.
        MAX_STEPS: The steps ran out.
        STALLED: No step helps, yet the point fails the test.
        NON_FINITE: A NaN or an infinity came at the start, or after a step of your optimizer.
        UNBOUNDED: The value kept falling as the point ran away.
        CROSSED_BOUNDS: A traced lower bound is above its upper one.
    """

    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2
    NON_FINITE = 3
    UNBOUNDED = 4
    CROSSED_BOUNDS = 5

    def __str__(self) -> str:
        return self.name.lower()


_MESSAGES = {
    Status.CONVERGED: "The point is a local minimum, to the tolerance.",
    Status.MAX_STEPS: "The steps ran out. Raise max_steps, or start again from this point.",
    Status.STALLED: (
        "No step makes progress, but the point could not be shown to be a minimum. It may be on a plateau or a "
        "tail that has none, at a kink or a saddle, or rounding may hide the way. Try another start or float64."
    ),
    Status.NON_FINITE: (
        "The value or the gradient is NaN or infinite, at the start or after the last step that was kept. "
        "Start inside the function's domain, or lower the optimizer's rate."
    ),
    Status.UNBOUNDED: "The value kept falling as the point ran away. The function seems to have no minimum.",
    Status.CROSSED_BOUNDS: "A lower bound is above its upper bound, or is NaN, so no step was taken.",
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Solution:
    """The result of `minimize`. It is a pytree, so `vmap` gives each field a leading axis.

    Attributes:
        x: The last point, in the structure of the start.
        value: The function there.
        steps: The steps taken.
        evaluations: The work done, in gradients. A Hessian of n variables counts as n.
        code: The `status` as an integer array.
        path: With `keep_path`, the start and then the point after each step, along a first axis. Under `jit` or
            `vmap` it has `max_steps + 1` rows, and repeats the last point.
        values: With `keep_path`, the function along the path.
    """

    x: Params
    value: Array
    steps: Array
    evaluations: Array
    code: Array
    path: Params | None = None
    values: Array | None = None

    @property
    def converged(self) -> Array:
        """Whether the point was shown to be a local minimum."""
        return self.code == int(Status.CONVERGED)

    @property
    def status(self) -> Any:
        """A `Status`. For a batch, or inside `jit`, it is an array, which compares with `Status` members."""
        return self.code if is_traced(self.code) or self.code.ndim else Status(int(self.code))

    @property
    def message(self) -> str:
        """The status in words, with what to try. For a batch, the number of runs with each status."""
        if self.code.ndim:
            return ", ".join(f"{n} {status}" for status in Status if (n := int((self.code == status).sum())))
        return _MESSAGES[self.status]

    def __repr__(self) -> str:
        status = self.status if isinstance(self.code, jax.Array) else self.code
        return f"Solution(status={status}, value={self.value}, steps={self.steps}, x={self.x})"
