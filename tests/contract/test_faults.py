import pytest

import gradx
from tests.contract.faults import CASES


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_gives_the_right_value(case):
    case(gradx)
