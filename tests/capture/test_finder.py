"""Finding the server without a pid. Other servers may run here, so each test shows only its own."""

import json
import shutil
import subprocess
import sys

import pytest

from nsyspipe.capture.finder import NoServer, find_only_server
from nsyspipe.capture.processes import Process, read_process
from nsyspipe.errors import NsyspipeError
from tests.capture.scripted import program
from tests.capture.test_processes import SGLANG, leaves, tree

ALONE = ["unshare", "--user", "--map-root-user", "--pid", "--net", "--fork", "--kill-child", "--mount-proc"]


def table(*pids):
    return [read_process(pid) for pid in pids]


def test_the_only_server_is_found_among_its_clients_and_helpers():
    children = {
        "vllm serve": {"VLLM::EngineCore": leaves("VLLM::Worker_TP0", "VLLM::Worker_TP1")},
        "vllm bench serve": {},
    }
    with tree("bash", children) as pids:
        assert find_only_server(table(*pids.values())) == pids["vllm serve"]
        with pytest.raises(NoServer):
            find_only_server(table(pids["bash"], pids["vllm bench serve"]))


SPAWNS_A_RANK = """
import subprocess, sys
rank = "import setproctitle, sys; setproctitle.setproctitle('sglang::scheduler'); print(flush=True); input()"
child = subprocess.Popen([sys.executable, "-c", rank], stdout=subprocess.PIPE)
child.stdout.readline()
print(child.pid, end="")
"""


def test_several_servers_are_listed_without_their_keys(tmp_path):
    flags = ("serve", "--model-path", "org/model", "--port", 31234, "--api-key", "secret")
    with (
        program(tmp_path, "sglang", *flags, code=SPAWNS_A_RANK) as one,
        tree(SGLANG, leaves("sglang::scheduler")) as pids,
        pytest.raises(NsyspipeError) as raised,
    ):
        find_only_server(table(one.pid, int(one.first_line), *pids.values()))
    _, first, second = str(raised.value).splitlines()
    assert first.split() == ["--pid", str(one.pid), "SGLang", "org/model", "port", "31234"]
    assert second.split()[:2] == ["--pid", str(pids[SGLANG])]


def test_an_unknown_program_on_a_gpu_is_listed_and_not_chosen(tmp_path, monkeypatch):
    monkeypatch.setattr(Process, "uses_gpu", lambda _: True)
    with program(tmp_path, "train.py") as training, program(tmp_path, "trtllm-serve", "m") as server:
        with pytest.raises(NoServer, match=f"--pid {training.pid}  train.py"):
            find_only_server(table(training.pid))
        assert find_only_server(table(training.pid, server.pid)) == server.pid


COMMANDS = """
import fcntl, json, socket, struct, subprocess, sys
from tests.refserver.running import refserver

fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 1))  # SIOCSIFFLAGS: up

def run(*words):
    ran = subprocess.run([sys.executable, "-m", "nsyspipe", *words], input="", capture_output=True, text=True)
    return ran.returncode, ran.stdout, ran.stderr

capture = ("capture", "--via", "torch", "--no-sampling", "--steps", "8", "-o", sys.argv[1])
said = {"none": run(*capture)}
with refserver("--admin-api-key", "admin") as one:
    with refserver() as two:
        said |= {"pids": [one.pid, two.pid], "several": run(*capture), "doctor of several": run("doctor")}
    said |= {"one": run(*capture), "doctor": run("doctor", "--json")}
print(json.dumps(said))
"""


@pytest.mark.slow
def test_capture_and_doctor_need_no_pid(tmp_path, monkeypatch, pytestconfig):
    if not shutil.which("unshare") or subprocess.run([*ALONE, "true"], capture_output=True).returncode:
        pytest.skip("a pid namespace cannot be made")
    monkeypatch.setenv("NSYSPIPE_ADMIN_KEY", "admin")
    monkeypatch.setenv("NSYSPIPE_NSYS", "/nowhere")
    # The shell stays, since a Python that is pid 1 could be taken for a container's server.
    command = [*ALONE, "sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", COMMANDS, tmp_path / "out"]
    said = json.loads(subprocess.check_output(command, cwd=pytestconfig.rootpath))
    assert [said[case][0] for case in ("none", "several", "doctor of several", "one")] == [2, 2, 2, 0], said
    for case in ("several", "doctor of several"):
        assert all(f"--pid {pid} " in said[case][2] for pid in said["pids"])
    server = json.loads(said["doctor"][1])["checks"][0]
    assert (server["name"], server["status"]) == ("server", "ok")
    assert all(part in server["text"] for part in ("SGLang", f"pid {said['pids'][0]},"))
