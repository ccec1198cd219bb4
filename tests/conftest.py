import gc
import os
from importlib.metadata import version
from pathlib import Path

# Test programs are tiny, so nearly all of their time goes to generating code. These flags change only that.
FLAGS = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes"
FLAGS += " --xla_cpu_parallel_codegen_split_count=1"
if version("jaxlib").startswith("0.10."):
    FLAGS += " --xla_cpu_use_fusion_emitters=false"
# `run.py test` sets this for a pass of its own over the tests that optimised code could change.
if not os.environ.get("GRADX_DEFAULT_XLA_FLAGS"):
    os.environ["XLA_FLAGS"] = f"{FLAGS} {os.environ.get('XLA_FLAGS', '')}"
# Otherwise the first test process would claim most of a GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ["MPLBACKEND"] = "agg"
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its threads spin, which starves tests that run side by side.
# JAX's keys cover its version and the XLA flags, so all runs share one folder. An entry that another
# process is still writing fails to decompress, and is compiled again. The tests' own subprocesses inherit these.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

import jax
import pytest

from gradx.core.xla import forced_platform

# Tracing makes many short-lived objects, and lowering would record pytest's deep stack for each operation.
gc.set_threshold(50_000, 20, 100)
jax.config.update("jax_traceback_in_locations_limit", 0)


def pytest_collection_modifyitems(config, items):
    if not os.environ.get("GRADX_THOROUGH"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("thorough")])
        items[:] = [item for item in items if not item.get_closest_marker("thorough")]


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=["cpu", "gpu"])
def platform(request):
    """Runs a test on each platform's code, whatever the device."""
    with forced_platform(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def as_exact_as_a_cpu(request):
    """A GPU multiplies in TensorFloat-32 by default, and tolerances here are float32's."""
    if jax.default_backend() == "cpu" or "platform" in request.fixturenames:
        yield
    elif request.node.get_closest_marker("cpu_only"):
        pytest.skip("It checks what XLA or LAPACK does on a CPU.")
    else:
        with jax.default_matmul_precision("highest"):
            yield
