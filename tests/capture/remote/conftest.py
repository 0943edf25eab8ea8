import getpass
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.refserver.running import wait_for


@pytest.fixture(scope="session")
def bare_python(tmp_path_factory):
    """A Python without packages: 3.10 where it is on PATH or among pyenv's, and otherwise ours."""
    found = [
        *Path.home().glob(".pyenv/versions/3.10*/bin/python"),
        shutil.which("python3.10"),
        sys.executable,
    ]
    folder = tmp_path_factory.mktemp("bare")
    for python in filter(None, found):
        if not subprocess.run(
            [python, "-m", "venv", "--without-pip", folder], capture_output=True
        ).returncode:
            return folder / "bin/python"
    raise AssertionError("no Python makes a virtual environment")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="session")
def _sshd(tmp_path_factory, bare_python):
    daemon, client = shutil.which("sshd", path=f"{os.defpath}:/usr/sbin"), shutil.which("ssh")
    if not (daemon and client):
        pytest.skip("sshd is not installed (Debian: openssh-server)")
    folder, port = tmp_path_factory.mktemp("sshd"), free_port()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    for name in ("tmp", "bin", "client"):
        (folder / name).mkdir()
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        "PidFile none\nStrictModes no\nPasswordAuthentication no\n"
        f"SetEnv HOME={folder} TMPDIR={folder}/tmp PATH={folder}/bin:{bare_python.parent}:/usr/bin:/bin\n"
        "AcceptEnv NODE\n"
        'ForceCommand printf "a login script that talks"; '
        '[ "$NODE" ] && export PATH=~/$NODE:$PATH NSYSPIPE_NSYS=~/$NODE/nsys; eval "$SSH_ORIGINAL_COMMAND"\n'
    )
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        "Host first\nSetEnv NODE=first\nHost second\nSetEnv NODE=second\n"
        f"Host down\nPort {free_port()}\nHost *\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\n"
        f"IdentityFile {folder}/user\nIdentitiesOnly yes\nUserKnownHostsFile {folder}/known_hosts\n"
    )
    (folder / "client/ssh").write_text(f'#!/bin/sh\nexec {client} -F {folder}/config "$@"\n')
    (folder / "client/ssh").chmod(0o755)
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    with subprocess.Popen([daemon, "-D", "-f", folder / "sshd_config", "-E", folder / "log"]) as process:
        try:
            wait_for(lambda: (folder / "log").exists() and "listening" in (folder / "log").read_text())
            yield folder
        finally:
            process.terminate()


@pytest.fixture
def sshd(_sshd, monkeypatch):
    """The far side's home, with its `tmp` and `bin`. For `ssh`, every host but `down` is that one.

    The hosts `first` and `second` also have the folders of those names on their PATH, with an nsys.
    """
    monkeypatch.setenv("PATH", f"{_sshd}/client:{os.environ['PATH']}")
    yield _sshd
    for left in (_sshd / "tmp").iterdir():
        shutil.rmtree(left, ignore_errors=True)
