"""Wherever a window falls in a real server's work, it has the same steps."""

import random
import shutil
import sqlite3
from contextlib import closing

import pytest

import nsyspipe
from nsyspipe.trace.trim import trim
from tests.samples import TRACES, altered

# In each of these a decode step is one large graph. A prefill has none, or a small one for each layer.
REPLAYS = """
    select min(start), max(end) from CUPTI_ACTIVITY_KIND_KERNEL
    where graphNodeId group by correlationId having count(*) > 50 order by 1
"""


def export_of(name, folder):
    export = altered(f"{name}/trace", folder)
    with closing(sqlite3.connect(export)) as database:
        (origin,) = database.execute("select utcEpochNs from TARGET_INFO_SESSION_START_TIME").fetchone()
        return export, [(origin + start, origin + end) for start, end in database.execute(REPLAYS)]


def test_a_prefill_that_launches_in_another_order_hides_no_steps():
    steps = nsyspipe.attribute(TRACES / "layouts" / "sglang_short_requests").document.steps
    assert (steps.decode, steps.prefill) == (14, 2)


def test_a_kernel_that_runs_twice_a_step_does_not_halve_it():
    result = nsyspipe.attribute(TRACES / "layouts" / "vllm_four_layers").document
    assert (result.steps.decode, result.step_ms) == (21, pytest.approx(2.41, rel=0.01))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["servers/sglang_mixed", "layouts/sglang_short_requests", "layouts/vllm_four_layers"]
)
def test_a_window_has_a_decode_step_for_each_replay(name, tmp_path):
    whole, replays = export_of(name, tmp_path)
    seeded = random.Random(0)
    for _ in range(15):
        count = seeded.randint(6, min(24, len(replays) - 2))
        first = seeded.randrange(len(replays) - count - 1)
        window = shutil.copy(whole, tmp_path / "window.sqlite")
        edges = (replays[first], replays[first + count + 1])
        trim(window, tuple(seeded.randint(*replay) for replay in edges))
        # The edges may cut the steps next to them too.
        assert count - 2 <= nsyspipe.attribute(window).document.steps.decode <= count + 1, (first, count)
