"""Staying responsive during long work: short calls, a progress bar, and Ctrl-C."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

_CALL_SECONDS = 0.25
FIRST_LENGTH = 4


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during `fit`, `sweep` or `map_trials`.

    Args:
        message: What the exception prints.
        result: The work that was finished. At a prompt or in a notebook, it is `sys.last_value.result`.
    """

    def __init__(self, message: str = "", result: Any = None) -> None:
        super().__init__(message)
        self.result = result


@contextlib.contextmanager
def keeping_work(driver: str, save: Callable[[], None], result: Callable[[], Any]) -> Iterator[None]:
    """Whatever ends the block, saves, and puts the work so far on the exception as `result`."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        note = f"{driver} stopped. This exception's `result` holds the work that was finished."
        raised: Any = Interrupted(note) if isinstance(error, KeyboardInterrupt) else error
        try:
            save()
        except Exception as failure:
            raised.add_note(f"{driver} could not save to checkpoint_dir: {failure}")
        with contextlib.suppress(Exception):  # Nothing may hide the first error.
            raised.result = result()
            if raised is error:
                error.add_note(note)
        if raised is error:
            raise
        raise raised from None


def next_length(length: int, steps: int, seconds: float) -> int:
    """How many steps a compiled call should take, now that one has taken `steps` in `seconds`.

    Python sees Ctrl-C only between calls.
    """
    fitting = int(steps * _CALL_SECONDS / max(seconds, 1e-6))
    # A short call is mostly overhead, so it is no reason to slow down unless it was itself slow.
    return max(1, fitting if seconds > _CALL_SECONDS else max(fitting, length))


class Bar:
    """A tqdm bar. By default it appears after a second, and only on a terminal or in a notebook."""

    def __init__(
        self, label: str, total: int | None, done: int, show: bool | None, unit: str = "step"
    ) -> None:
        self._bar: Any = None
        if show or (show is None and _is_watched()):
            from tqdm import tqdm

            delay = 0 if show else 1
            self._bar = tqdm(desc=label, total=total, initial=done, unit=unit, delay=delay, leave=bool(show))

    def show(self, done: int, **figures: float) -> None:
        if self._bar is not None:
            self._bar.set_postfix(figures, refresh=False)
            self._bar.update(done - self._bar.n)

    def __enter__(self) -> "Bar":
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()


def _is_watched() -> bool:
    is_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    return is_terminal or "ipykernel" in sys.modules
