"""Every transformation that gradx offers. Each module here lists some in `ENTRIES`, and the contract tests run all."""

import importlib
import pkgutil

CATALOGUE = [
    entry
    for module in pkgutil.iter_modules(__path__)
    for entry in getattr(importlib.import_module(f"{__name__}.{module.name}"), "ENTRIES", ())
]
