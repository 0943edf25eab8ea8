"""`--container` and `--pod`. A container's files are this machine's, and it has its own pids and network."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from nsyspipe.capture.remote import boot
from nsyspipe.capture.remote.place import Place, places
from nsyspipe.errors import NsyspipeError
from tests.capture.remote.pod_api import cluster
from tests.capture.rig import manifest_of
from tests.refserver.running import wait_for

SERVER = [sys.executable, "-m", "nsyspipe", "refserver", "--device", "none", "--tp", "2"]
RANKS = "grep -l '^sglang::scheduler' /proc/[0-9]*/cmdline | cut -d/ -f3"


def need(*programs):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"not installed: {', '.join(missing)}")


@pytest.fixture(autouse=True)
def only_our_engines(tmp_path, monkeypatch):
    """Looking for a container must not reach an engine of this machine's."""
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/engine")
    (tmp_path / "containers.conf").write_text(
        '[containers]\ndefault_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]\n'
        f'[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "none"\n'
        f'tmp_dir = "{tmp_path}/p"\n'
    )
    (tmp_path / "storage.conf").write_text(
        f'[storage]\ndriver = "vfs"\ngraphroot = "{tmp_path}/store"\nrunroot = "{tmp_path}/run"\n'
    )
    monkeypatch.setenv("CONTAINERS_CONF", str(tmp_path / "containers.conf"))
    monkeypatch.setenv("CONTAINERS_STORAGE_CONF", str(tmp_path / "storage.conf"))


def await_server(rig, enter):
    def inside(script):
        return subprocess.run([*enter, "sh", "-c", script], capture_output=True, text=True).stdout

    wait_for(lambda: "ready on" in inside(f"cat {rig.folder}/log"))
    rig.plant_kernels(ranks := inside(RANKS).split())
    return ranks[0]


def serving(rig, prefix=""):
    start = f"TMPDIR={rig.folder}/tmp exec {prefix} {shlex.join(SERVER)}"
    return ["sh", "-c", f"cd {Path.cwd()} && {start} >{rig.folder}/log 2>&1"]


@contextmanager
def podman(rig, *flags, prefix=""):
    need("podman", "runc")
    flags = ["-d", "--name=llm", "--network=none", f"-v={rig.folder}:{rig.folder}", *flags, "--rootfs", "/:O"]
    started = subprocess.run(["podman", "run", *flags, *serving(rig, prefix)], capture_output=True, text=True)
    try:
        if started.returncode:
            pytest.skip(f"podman cannot run a container here: {started.stderr}")
        yield await_server(rig, ["podman", "exec", "llm"])
    finally:
        subprocess.run(["podman", "rm", "-f", "-t", "0", "llm"], capture_output=True)


@contextmanager
def docker(rig, *flags, prefix=""):
    """An engine of the test's own. Its image has nothing but this machine's links, such as /bin."""
    need("docker", "dockerd")
    own = rig.folder / "docker"
    (own / "image").mkdir(parents=True)
    for path in Path("/").iterdir():
        if path.is_symlink():
            (own / "image" / path.name).symlink_to(path.readlink())
        elif path.is_dir() and path.name not in ("proc", "sys", "dev", "run"):
            flags += (f"-v={path}:{path}:{'rw' if path.name == 'tmp' else 'ro'}",)
    settings = {"data-root": f"{own}/data", "exec-root": f"{own}/run", "pidfile": f"{own}/pid"}
    settings |= {"hosts": [os.environ["DOCKER_HOST"]], "storage-driver": "vfs", "bridge": "none"}
    settings |= {"log-level": "error"}
    settings |= dict.fromkeys(("iptables", "ip-forward", "ip-masq"), False)
    (own / "settings").write_text(json.dumps(settings))

    def run(*arguments):
        return subprocess.run(["docker", *arguments], capture_output=True, text=True)

    with subprocess.Popen(["dockerd", "--config-file", own / "settings"]) as engine:
        try:
            wait_for(lambda: engine.poll() is not None or not run("version").returncode)
            run("import", shutil.make_archive(own / "image", "tar", own / "image"), "empty")
            flags = ("-d", "--name=llm", "--network=none", "--pull=never", *flags)
            if (started := run("run", *flags, "empty", *serving(rig, prefix))).returncode:
                pytest.skip(f"Docker cannot run a container here: {started.stderr}")
            yield await_server(rig, ["docker", "exec", "llm"])
        finally:
            run("rm", "-f", "llm")
            engine.terminate()


@pytest.fixture
def there(rig, bare_python, monkeypatch, ptrace):
    monkeypatch.setenv("NSYSPIPE_REMOTE_NSYS", str(rig.nsys))
    monkeypatch.setenv("NSYSPIPE_REMOTE_PYTHON", str(bare_python))
    return rig


def assert_captured(result, folder):
    assert result.returncode == 0, result.stderr
    assert len(json.loads(result.stdout)["ranks"]) == 2
    assert manifest_of(folder)["stop"] == "hold"


def test_podman_behind_ssh(there, sshd, tmp_path, monkeypatch):
    monkeypatch.setenv("NSYSPIPE_ADMIN_KEY", "a-key-of-this-side")
    names = ("CONTAINERS_CONF", "CONTAINERS_STORAGE_CONF", "DOCKER_HOST")
    with podman(there) as pid:
        for engine in filter(shutil.which, ("podman", "docker")):
            settings = " ".join(f"{name}={os.environ[name]}" for name in names)
            (sshd / "bin" / engine).write_text(f'#!/bin/sh\n{settings} exec {shutil.which(engine)} "$@"\n')
            (sshd / "bin" / engine).chmod(0o755)
        flags = ("--host", "box", "--yes", "--json")
        assert_captured(there.capture(pid, tmp_path / "out", *flags, "--container", "llm"), tmp_path / "out")
        assert b"a-key-of-this-side" not in (tmp_path / "out/trace.sqlite").read_bytes()
        # The server is pid 1 there, and has adopted the session's processes.
        code = "from nsyspipe.capture.tree import find_tree; print(find_tree(1).processes)"
        tree = subprocess.check_output(
            ["podman", "exec", f"-w={Path.cwd()}", "llm", sys.executable, "-c", code], text=True
        )
        assert "scheduler_TP1" in tree and not re.search("--start-agent|placeholder|tail", tree)
        absent = there.capture(pid, tmp_path / "none", *flags, "--container", "podman:other")
    assert (absent.returncode, "cannot enter container podman:other" in absent.stderr) == (2, True)


def test_dockers_client_survives_ctrl_c(there, tmp_path):
    flags = ("--container", "docker:llm", "--yes", "--steps", "5000")
    with docker(there) as pid, there.capture_until("recording 5000", pid, tmp_path / "out", *flags) as local:
        os.killpg(local.pid, signal.SIGINT)
        said = local.communicate()[1]
    assert (local.returncode, manifest_of(tmp_path / "out")["stop"]) == (130, "hold"), said


@pytest.fixture
def undumpable(tmp_path):
    """A process that may not dump core needs CAP_SYS_PTRACE to be traced, as any does under Yama."""
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text("import ctypes; ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)")
    return site


def test_a_container_that_forbids_ptrace_names_the_flag_that_cures_it(there, tmp_path, undumpable):
    with podman(there, f"-v={undumpable}:{undumpable}", prefix=f"env PYTHONPATH={undumpable}") as pid:
        flags = ("--container", "llm", "--yes", "--json")
        refused = there.capture(pid, tmp_path / "out", *flags)
        assert refused.returncode == 2
        assert "--privileged" in refused.stderr
        assert "--cap-add SYS_PTRACE" in refused.stderr, refused.stderr
        assert_captured(there.capture(pid, tmp_path / "out", *flags, "--privileged"), tmp_path / "out")


def test_docker_with_the_capability_and_a_server_that_is_found(there, tmp_path, undumpable):
    """The container sees no server but its own, and has a home that it may not write to."""
    with docker(there, "--cap-add=SYS_PTRACE", prefix=f"env PYTHONPATH={undumpable}"):
        flags = ("--container", "llm", "--yes", "--json", "--no-sampling", "-o", tmp_path / "out")
        assert_captured(there.run("capture", *flags), tmp_path / "out")


@pytest.mark.parametrize(("mount", "status"), [("exec", "ok"), ("noexec", "warning")])
def test_a_container_whose_user_has_no_home(rig, mount, status):
    need("podman", "runc", "/usr/bin/python3")
    flags = ["-d", "--name=llm", "--network=none", "--user=4321", "--env=HOME=/proc/none"]
    flags += [f"--tmpfs=/scratch:{mount},mode=1777", "--env=TMPDIR=/scratch"]
    if subprocess.run(
        ["podman", "run", *flags, "--rootfs", "/:O", "sleep", "99"], capture_output=True
    ).returncode:
        pytest.skip("podman cannot run a container here")
    try:
        ran = rig.run(
            "doctor", "--container=podman:llm", "--json", env={"NSYSPIPE_REMOTE_PYTHON": "/usr/bin/python3"}
        )
    finally:
        subprocess.run(["podman", "rm", "-f", "-t", "0", "llm"], capture_output=True)
    assert {each["name"]: each["status"] for each in json.loads(ran.stdout)["checks"]}["compiler"] == status


def test_lxc(there, tmp_path):
    need("lxc-execute")
    name = f"nsyspipe-test-{os.getpid()}"
    (tmp_path / "lxc").write_text(
        "lxc.net.0.type = empty\nlxc.net.0.flags = up\n"
        "lxc.mount.auto = proc:rw\nlxc.apparmor.profile = unchanged\n"
        "lxc.console.path = none\nlxc.autodev = 0\n"
    )
    command = ["lxc-execute", "-n", name, "-f", tmp_path / "lxc", "--"]
    if said := subprocess.run([*command, "true"], capture_output=True, text=True).stderr:
        pytest.skip(f"LXC cannot run a container here: {said}")
    with subprocess.Popen([*command, *serving(there)], stdin=subprocess.DEVNULL):
        try:
            pid = await_server(there, ["lxc-attach", "-n", name, "--"])
            result = there.capture(pid, tmp_path / "out", "--container", name, "--yes", "--json")
        finally:
            subprocess.run(["lxc-stop", "-k", "-n", name])
    assert_captured(result, tmp_path / "out")


def test_kubectl(launched, bare_python, tmp_path):
    """The cluster is scripted."""
    need("kubectl")
    rig, server = launched
    env = {"KUBECONFIG": str(tmp_path / "kubeconfig"), "HOME": str(tmp_path)}
    with cluster(tmp_path / "kubeconfig", rig.env | {"PATH": f"{bare_python.parent}:{os.defpath}"}) as execs:
        flags = ("--pod", "serving/llm-0", "--container", "engine", "--json")
        assert_captured(rig.capture(server.pid, tmp_path / "out", *flags, env=env), tmp_path / "out")
        absent = rig.capture(server.pid, tmp_path / "none", "--pod", "llm-0", env=env)
    assert [query["container"] for query in execs] == [["engine"]]
    assert (absent.returncode, "cannot run a command on pod llm-0" in absent.stderr) == (2, True)


def test_scripted_incus_gets_the_command_after_docker_has_failed(tmp_path, monkeypatch):
    scripts = {"docker": "echo no such container; exit 1", "incus": '[ "$3" = llm ] && shift 4 && exec "$@"'}
    for name, script in scripts.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "sh").symlink_to("/bin/sh")
    (tmp_path / "true").symlink_to(shutil.which("true"))
    monkeypatch.setenv("NSYSPIPE_REMOTE_PYTHON", sys.executable)
    options = {"env": {"PATH": str(tmp_path)}, "input": "it's $here", "capture_output": True, "text": True}
    assert (
        subprocess.run(Place(container="llm").command("print(input())"), **options).stdout == "it's $here\n"
    )
    assert "docker: no such container" in subprocess.run(Place(container="x").command(""), **options).stderr


@pytest.mark.parametrize("shell", ["sh", "bash", "fish", "tcsh"])
def test_any_login_shell_passes_the_command_on_unchanged(tmp_path, monkeypatch, shell):
    need(shell)
    (tmp_path / "podman").write_text('#!/bin/sh\nshift 3 && exec "$@"\n')
    (tmp_path / "podman").chmod(0o755)
    (python := tmp_path / "it's a $python; *").symlink_to(sys.executable)
    monkeypatch.setenv("NSYSPIPE_REMOTE_PYTHON", str(python))
    line = Place("box", container="podman:llm").command(boot.LOADER)[-1]
    env = {"PATH": f"{tmp_path}:{os.defpath}", "HOME": str(tmp_path)}
    ran = subprocess.run([shell, "-c", line], input=b'"boot = print"\n', capture_output=True, env=env)
    assert (ran.returncode, b"BufferedReader" in ran.stdout) == (0, True), ran.stderr


def test_what_is_given_once_holds_for_every_node():
    assert places(["a", "b"], [], ["llm"]) == [Place("a", None, "llm"), Place("b", None, "llm")]
    assert places(["jump"], ["n/a", "n/b"]) == [Place("jump", "n/a"), Place("jump", "n/b")]


@pytest.mark.parametrize(
    "given",
    [
        {"hosts": ["a", "a"]},
        {"hosts": ["a", "b", "c"], "containers": ["x", "y"]},
        {"hosts": [""]},
        {"pods": ["a/b/c"]},
        {"pods": ["--help"]},
        {"containers": ["rkt:x"]},
        {"containers": ["x; true"]},
        {"containers": ["x"], "sudo": True},
        {"pods": ["a"], "containers": ["x"], "privileged": True},
    ],
)
def test_places_that_make_no_sense_are_refused(given):
    with pytest.raises(NsyspipeError):
        places(**given)
