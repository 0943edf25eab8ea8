"""Roles against the module ranges and shapes of real servers, which nsyspipe does not get to see."""

import pytest

from tests.operator_truth import compare, scores
from tests.samples import TRACES

RECORDINGS = sorted((TRACES / "operators").glob("*/*.json.xz"))


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: f"{path.parent.name}-{path.name.split('.')[0]}")
def test_nearly_all_time_has_its_true_role(path):
    ns = compare(path)
    with_role, with_truth, right = scores(ns)
    assert (with_role > 0.93, with_truth > 0.75, right > 0.995) == (True, True, True)
    # No projection is missed or mistaken, however small.
    assert not [pair for pair in ns if "_proj" in str(pair[0]) and pair[0] != pair[1]]
