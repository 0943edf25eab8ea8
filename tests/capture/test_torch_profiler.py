import gzip
import json
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from nsyspipe.capture.load.health import check_tokens_flow
from nsyspipe.capture.load.steady import Load
from nsyspipe.capture.request import Progress
from nsyspipe.capture.server.discovery import find_server
from nsyspipe.capture.torch_profiler import TEST_STEPS, Profiler
from nsyspipe.errors import NsyspipeError
from tests.capture.load.test_counters import VLLM_NAMES
from tests.capture.scripted import models, program, scripted
from tests.refserver.running import refserver, wait_for

pytestmark = pytest.mark.slow

TRACE = gzip.compress(b'{"traceEvents": [{"ph": "X", "cat": "kernel"}]}')


@pytest.fixture
def profile(tmp_path):
    (folder := tmp_path / "capture").mkdir()

    def run(server, ranks=None, timeout_s=60):
        try:
            return Profiler(server, ranks, timeout_s).record(folder, 7, 5, Progress())
        except NsyspipeError as error:
            for left in re.findall(r"/tmp/nsyspipe-torch-\w+", str(error)):
                shutil.rmtree(left)
            raise

    run.folder = folder
    return run


@pytest.fixture(scope="module")
def running():
    with refserver("--tp", 2, "--admin-api-key", "admin") as server:
        yield server


@pytest.fixture
def server(running, monkeypatch):
    monkeypatch.setenv("NSYSPIPE_ADMIN_KEY", "admin")
    running.post("/faults")
    return find_server(running.pids)


def test_each_ranks_window_is_collected(server, profile):
    with Load(server):
        traces = profile(server)
    assert [trace.name.partition("-TP-")[2] for trace in traces] == ["0.trace.json.gz", "1.trace.json.gz"]
    assert sorted(profile.folder.iterdir()) == traces
    for trace in traces:
        events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
        assert sum(event["name"] == "step[DECODE bs=1]" for event in events) == 7
        assert trace.stat().st_mode & 0o777 == 0o600


def test_start_says_yes_stop_times_out_and_the_folder_stays_empty(running, server, profile, capsys):
    running.post("/faults", {"faults": ["profile_hang"]})
    with Load(server), pytest.raises(NsyspipeError) as raised:
        profile(server, timeout_s=2)
    for part in ("0 of 2 ranks", "/stop_profile did not answer", "without --via torch"):
        assert part in str(raised.value)
    assert capsys.readouterr().err.count("\n") == 1, "a window followed the failed test"
    assert running.post("/stop_profile", key="admin")[0] == 500
    assert check_tokens_flow(server) > 0


def test_an_idle_server_is_not_left_profiling(running, server, profile):
    with pytest.raises(NsyspipeError, match=r"holds no kernel. Either the server had no requests"):
        profile(server, timeout_s=3)
    assert running.post("/stop_profile", key="admin")[0] == 500


def test_someone_elses_profile_is_not_stopped(running, server, profile, tmp_path):
    running.post("/start_profile", {"output_dir": str(tmp_path / "theirs")}, key="admin")
    with pytest.raises(NsyspipeError, match="may be open already"):
        profile(server)
    assert running.post("/stop_profile", key="admin")[0] == 200


def test_401_403_and_404_have_their_cures(running, profile, tmp_path):
    with pytest.raises(NsyspipeError, match=r"\(401\). Set NSYSPIPE_ADMIN_KEY"):
        profile(find_server(running.pids))
    with refserver() as locked, pytest.raises(NsyspipeError, match=r"\(403\).*started with --admin-api-key"):
        profile(find_server(locked.pids))
    for name, cure in [("vllm", "Start it with --profiler-config"), ("trtllm-serve", "without --via torch")]:
        with (
            scripted(models("x")) as http,
            program(tmp_path, name) as process,
            pytest.raises(NsyspipeError, match=rf"(?s)\(404\).*{cure}"),
        ):
            profile(find_server([process.pid], http.url))


@pytest.fixture
def vllm(tmp_path, request):
    (folder := tmp_path / "traces").mkdir()
    (folder / "rank0.1.pt.trace.json.gz").write_bytes(TRACE)
    config = json.dumps({"profiler": "torch", "torch_profiler_dir": "traces"} | getattr(request, "param", {}))
    with program(
        tmp_path, "vllm", "serve", "m", "-tp", 2, "--profiler-config", config, cwd=tmp_path
    ) as process:
        process.folder = folder
        yield process


def writes(folder, contents):
    def stop(_):
        for name, content in contents.items():
            (folder / f"{name}.{time.time_ns()}.pt.trace.json.gz").write_bytes(content)
        return ""

    return models("vllm") | {"POST /start_profile": "", "POST /stop_profile": stop}


def test_vllms_files_are_told_from_old_ones_and_from_the_front_ends(vllm, profile):
    files = {"rank0": TRACE, "rank1": TRACE, "host_1.async_llm": gzip.compress(b"{}")}
    with scripted(writes(vllm.folder, files)) as http:
        traces = profile(find_server([vllm.pid], http.url))
    assert [trace.name[:6] for trace in traces] == ["rank0.", "rank1."]
    assert [body["max_iterations"] for body in http.bodies("POST /start_profile")] == [TEST_STEPS, 7]
    assert len(http.bodies("POST /stop_profile")) == 2


def test_vllms_window_is_sized_by_the_step_and_a_traced_front_end_is_asked_for_no_metrics(vllm, tmp_path):
    with scripted(writes(vllm.folder, {"rank0": TRACE})) as http:
        server = find_server([vllm.pid], http.url)
        http.received.clear()
        # At a guessed step time this window would take an hour.
        Profiler(server, 1).record(tmp_path, 10_000, 0.001, Progress(assume_yes=True))
    assert [route.partition("/")[2] for route, _, _ in http.received] == ["start_profile", "stop_profile"] * 2


def test_no_window_follows_a_test_whose_stop_timed_out_after_its_files_came(vllm, profile):
    routes = writes(vllm.folder, {"rank0": TRACE, "rank1": TRACE})
    write, done = routes["POST /stop_profile"], threading.Event()

    def stop(body):
        write(body)
        done.wait(60)

    with scripted(routes | {"POST /stop_profile": stop}) as http:
        with pytest.raises(NsyspipeError, match=r"did not answer in 2 s\. That was for a few steps"):
            profile(find_server([vllm.pid], http.url), timeout_s=2)
        done.set()
    assert len(http.bodies("POST /start_profile")) == 1


def test_a_rank_whose_file_is_cut_fails_the_capture_and_the_others_are_saved(vllm, profile):
    with (
        scripted(writes(vllm.folder, {"rank0": TRACE, "rank1": TRACE[:-9]})) as http,
        pytest.raises(NsyspipeError, match="1 of 2 ranks wrote a trace, saved in"),
    ):
        profile(find_server([vllm.pid], http.url), timeout_s=1)
    assert [path.name[:5] for path in profile.folder.iterdir()] == ["rank0"]
    assert len(http.bodies("POST /stop_profile")) == 1


PROFILES = """
import pathlib, sys
from nsyspipe.capture.server.discovery import find_server
from nsyspipe.capture.torch_profiler import Profiler, Progress
server = find_server([int(sys.argv[1])], sys.argv[2])
Profiler(server, 1).record(pathlib.Path(sys.argv[3]), 1, 100_000, Progress())
"""


def test_a_killed_capture_does_not_leave_the_profiler_running(vllm, tmp_path):
    with scripted(writes(vllm.folder, {})) as http:
        with subprocess.Popen([sys.executable, "-c", PROFILES, str(vllm.pid), http.url, tmp_path]) as capture:
            wait_for(lambda: http.bodies("POST /start_profile"))
            capture.kill()
        wait_for(lambda: http.bodies("POST /stop_profile"))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process as another user")
def test_the_servers_user_owns_the_folder_that_it_must_write_to(profile):
    owners = []

    def start(body):
        folder = Path(body["output_dir"])
        owners.append((folder.stat().st_uid, folder.stat().st_mode & 0o777))
        (folder / f"trtllm-trace-{len(owners)}-rank-0.json").write_bytes(gzip.decompress(TRACE))
        return ""

    with (
        scripted(models("tensorrt_llm") | {"POST /start_profile": start}) as http,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=65534) as process,
    ):
        assert [path.name for path in profile(find_server([process.pid], http.url))] == [
            "trtllm-trace-2-rank-0.json"
        ]
    assert owners == [(65534, 0o700)] * 2
    assert http.bodies("POST /stop_profile") == []


def trace_of(steps, step_s):
    marker = {"cat": "user_annotation", "name": "execute_context_0(0)_generation_1(1)"}
    spans = [{"ts": step * step_s * 1e6, "dur": step_s * 1e6} for step in range(steps)]
    events = [kind | span for span in spans for kind in (marker, {"cat": "kernel"})]
    empty = marker | {"name": "execute_context_0(0)_generation_0(0)"}
    return json.dumps({"traceEvents": events + [empty | span for span in spans]})


def clocked(folder, step_s, export_s_a_step):
    """As vLLM 0.26: it records until it is stopped, and answers the stop once the trace is written."""
    began, recorded = [], []

    def stop(_):
        steps = int((time.monotonic() - began[-1]) / step_s)
        recorded.append(steps)
        time.sleep(steps * export_s_a_step)
        (folder / f"rank0.{time.time_ns()}.pt.trace.json").write_text(trace_of(steps, step_s))
        return ""

    start = {"POST /start_profile": lambda _: began.append(time.monotonic()) or ""}
    return models("vllm") | start | {"POST /stop_profile": stop}, recorded


@pytest.mark.parametrize("untraced_ms", [12, 60])
def test_a_window_that_the_clock_ends_has_about_the_steps_that_were_asked_for(vllm, tmp_path, untraced_ms):
    routes, recorded = clocked(vllm.folder, step_s=0.02, export_s_a_step=0)
    with scripted(routes) as http:
        Profiler(find_server([vllm.pid], http.url), 1).record(tmp_path, 50, untraced_ms, Progress())
    assert 50 <= recorded[1] <= 70


@pytest.mark.parametrize("vllm", [{"ignore_frontend": True}], indirect=True)
@pytest.mark.parametrize("api_servers", [1, 4])
def test_a_server_that_speeds_up_after_the_test_records_no_more_steps_for_it(vllm, tmp_path, api_servers):
    step_counts = []

    def write_trace(_):
        (vllm.folder / f"rank0.{time.time_ns()}.pt.trace.json").write_text(trace_of(steps=7, step_s=0.2))
        return ""

    def metrics(_):
        """Each reading finds eight requests another ten steps on."""
        step_counts.append(steps := 10 * len(step_counts))
        values = (8, api_servers * steps, 8 * steps, 0.08 * steps, 8 * steps, 0, 0)
        return "\n".join(f"vllm:{name} {n}" for name, n in zip(VLLM_NAMES.split(), values, strict=True))

    def start(_):
        step_counts.clear()
        return ""

    routes = {"GET /metrics": metrics, "POST /start_profile": start, "POST /stop_profile": write_trace}
    with scripted(models("vllm") | routes) as http:
        Profiler(find_server([vllm.pid], http.url), 1).record(tmp_path, 50, 200, Progress(assume_yes=True))
    assert step_counts[-1] == 60


def test_a_long_freeze_is_asked_about_first_and_reported_afterwards(vllm, tmp_path, capsys):
    routes, recorded = clocked(vllm.folder, step_s=0.02, export_s_a_step=0.07)
    with scripted(routes) as http:
        profiler = Profiler(find_server([vllm.pid], http.url), 1)
        with pytest.raises(NsyspipeError, match="--yes"):
            profiler.record(tmp_path, 50, 10, Progress())
        assert len(recorded) == 1
        profiler.record(tmp_path, 50, 10, Progress(assume_yes=True))
    told = re.findall(r"warning: .* for ([\d.]+) s", capsys.readouterr().err)
    assert float(told[-1]) == pytest.approx(recorded[-1] * 0.07, rel=0.2)
