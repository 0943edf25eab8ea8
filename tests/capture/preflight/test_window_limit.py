"""An older nsys must not get the window in which it hangs a tensor-parallel server."""

from types import SimpleNamespace

import pytest

from nsyspipe.capture import cupti
from nsyspipe.capture.gpus import Gpus
from nsyspipe.capture.preflight import window_limit
from nsyspipe.servers import GENERIC
from tests.capture.rig import NSYSPIPE
from tests.refserver.running import refserver


@pytest.mark.parametrize(
    ("shipped", "driver", "can_hang", "reset"),
    [
        (["12.9", "13.0"], (13, 0), True, True),
        (["12.9", "13.2"], (13, 0), False, False),
        (["12.9", "13.2"], (12, 8), True, False),
        (["11.8", "12.4"], (12, 4), True, False),
        ([], (13, 0), True, False),
    ],
)
def test_the_cupti_that_suits_the_driver_decides(tmp_path, shipped, driver, can_hang, reset):
    for version in shipped:
        (tmp_path / f"libcupti.so.{version}").touch()
    assert window_limit.can_hang(tmp_path / "nsys", Gpus(cuda=driver)) is can_hang
    (directives,) = cupti.launch_directives(tmp_path / "nsys", driver).values()
    assert (cupti.RESET_EACH_WINDOW in directives) is reset


@pytest.mark.parametrize(
    ("ranks", "tp", "flags", "exposed"),
    [
        (8, 8, {}, True),
        (8, 8, {"disable_overlap_schedule": False, "async_scheduling": True}, True),
        (2, None, {}, True),
        (1, 2, {}, True),
        (1, 1, {}, False),
        (8, 8, {"disable_overlap_schedule": True}, False),
        (8, 8, {"cuda_graph_config": False}, False),
        (8, 8, {"enforce_eager": True}, False),
        (8, 8, {"async_scheduling": False}, False),
    ],
)
def test_only_a_flag_rules_out_graphs_or_overlap(ranks, tp, flags, exposed):
    assert window_limit.is_exposed(SimpleNamespace(type=GENERIC, tp=tp, flags=flags), ranks) is exposed


@pytest.mark.parametrize("prefix", [[], [*NSYSPIPE, "launch", "--"]], ids=["attached", "launched"])
@pytest.mark.slow
def test_a_fourth_window_needs_a_newer_nsys(rig, ptrace, tmp_path, prefix):
    with refserver("--tp", "2", "--overlap", prefix=prefix, env=rig.env) as server:
        rig.plant_kernels(server.ranks)
        flags = ("--yes", "--steps", "40")
        for number in "123":
            ran = rig.capture(server.pid, tmp_path / number, *flags)
            assert ran.returncode == 0, ran.stderr
        another_user = {"XDG_CACHE_HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
        fourth = rig.capture(server.pid, tmp_path / "4", *flags, env=another_user)
    if window_limit.can_hang(rig.real_nsys.resolve(), Gpus()):
        assert "has recorded 2 here and will refuse a fourth" in ran.stderr
        assert (fourth.returncode, rig.calls.count("start")) == (2, 3)
        assert "Restart it, and capture with nsys 2026.1" in fourth.stderr
    else:
        assert fourth.returncode == 0, fourth.stderr
        assert "can hang" not in fourth.stderr
