"""JAX fixes its devices when it starts, so the tests in `four_devices*.py` run in processes of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

FILES = sorted(Path(__file__).parent.glob("four_devices*.py"))


@pytest.mark.parametrize(
    "selection",
    [
        "test_catalogue and auto",
        "test_catalogue and not auto",
        pytest.param("not test_catalogue", marks=pytest.mark.thorough),
    ],
)
def test_on_four_devices(selection):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        *FILES,
        "-k",
        selection,
    ]
    result = subprocess.run(
        command,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-8000:]
