"""Opening states that an earlier version pickled, whose classes may since have moved."""

import pickle
import sys
from typing import IO, Any

__all__ = ["unpickle"]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if not module.startswith("gradx.modern."):
            return super().find_class(module, name)
        for path, home in list(sys.modules.items()):
            if path.startswith("gradx.") and getattr(vars(home).get(name), "__module__", None) == path:
                return vars(home)[name]
        raise pickle.UnpicklingError(
            f"This file holds a {module}.{name}, which is not part of an optimizer's state."
        )


def unpickle(file: IO[bytes]) -> Any:
    """`pickle.load`, which also finds the state classes that version 0.1 kept in `gradx.modern`.

    Like any pickle, the file can run code, so open only those that you trust.

    Args:
        file: A file opened with mode "rb".
    """
    return _Unpickler(file).load()
