"""Optional dependencies, imported on first use."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which of gradx's extras brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module.partition('.')[0]}, which could not be imported. "
            f'Install it from a clone of gradx with: pip install ".[{extra}]"'
        ) from error
