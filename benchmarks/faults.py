"""How many known ways to go silently wrong each library gets right."""

import collections
import warnings

import optax
import pytest

import gradx
from benchmarks import timing
from tests.contract.faults import CASES


def is_right(case, lib):
    try:
        with warnings.catch_warnings(action="ignore"):
            case(lib)
    except (Exception, pytest.fail.Exception):
        return False
    return True


def main():
    kinds = collections.defaultdict(list)
    for case in CASES:
        kinds[case.kind].append((is_right(case, optax), is_right(case, gradx)))
    kinds["**All**"] = [row for rows in kinds.values() for row in rows]
    timing.header("Cases that come out right", "kind of fault", "cases", "Optax", "gradx")
    for kind, rows in kinds.items():
        timing.row(kind, len(rows), *map(sum, zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
