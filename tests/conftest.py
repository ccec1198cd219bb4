import os

# Test programs are tiny, so nearly all of their time would go to LLVM's optimiser.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 " + os.environ.get("XLA_FLAGS", "")
os.environ["MPLBACKEND"] = "agg"

import jax
import pytest


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield
