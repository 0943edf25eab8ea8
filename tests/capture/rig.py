"""The reference server without a GPU, and the real nsys behind a wrapper that logs its calls and can fail.

Without a GPU nsys records no kernels, so the wrapper plants some in each export, over the whole recording.
"""

import json
import os
import shlex
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

NSYSPIPE = [sys.executable, "-m", "nsyspipe"]
# A shell shows both as 130. `python -m` ends by the signal, even a handled one, if it fell inside an `exec`,
# as when an import defines a dataclass.
INTERRUPTED = (130, -signal.SIGINT)
STEP_NS = 5_000_000
LAYER = ["rms_norm_kernel", "nvjet_tst_64x8_64x16_4x1_v_bz_TNT", "flash_fwd_splitkv_kernel"]
STEP = ["indexSelectSmallIndex", *LAYER * 4, "argmax_kernel"]
WRAPPER = """#!/bin/sh
echo "$1" >> {folder}/calls
[ -e {folder}/before-"$1" ] && . {folder}/before-"$1"
[ "$1" = export ] && [ -e {folder}/pids ] || exec {nsys} "$@"
shift
{nsys} export --lazy=false "$@" && exec {python} -S {rig} "$8" $(cat {folder}/pids)
"""


@dataclass
class Rig:
    folder: Path
    real_nsys: Path

    def __post_init__(self):
        (self.folder / "tmp").mkdir()
        names = {"folder": self.folder, "nsys": self.real_nsys, "python": sys.executable, "rig": __file__}
        self.nsys.write_text(WRAPPER.format(**{key: shlex.quote(str(name)) for key, name in names.items()}))
        self.nsys.chmod(0o755)

    @property
    def nsys(self):
        return self.folder / "nsys"

    @property
    def env(self):
        return {**os.environ, "NSYSPIPE_NSYS": str(self.nsys), "TMPDIR": str(self.folder / "tmp")}

    @property
    def calls(self):
        return (self.folder / "calls").read_text().split() if (self.folder / "calls").exists() else []

    def plant_kernels(self, pids):
        (self.folder / "pids").write_text(" ".join(map(str, pids)))

    def before(self, command, script):
        (self.folder / f"before-{command}").write_text(script)

    def reset(self):
        for path in (*self.folder.glob("before-*"), self.folder / "pids", self.folder / "calls"):
            path.unlink(missing_ok=True)

    def run(self, *arguments, env=None):
        command, env = [*NSYSPIPE, *map(str, arguments)], self.env | (env or {})
        return subprocess.run(command, input="", capture_output=True, text=True, env=env)

    def capture(self, pid, folder, *flags, **options):
        """Sampling takes time, and works only with a spare core. test_sampler.py has its tests."""
        return self.run("capture", "--pid", pid, "-o", folder, "--no-sampling", *flags, **options)

    @contextmanager
    def capture_until(self, stage, pid, folder, *flags):
        """A capture that has just announced `stage`, in a process group of its own as in a terminal."""
        # Tests that run in a shell's background, or under nohup, would pass on ignored signals.
        command = ["env", "--default-signal=INT,HUP", *NSYSPIPE]
        command += map(str, ("capture", "--pid", pid, "-o", folder, "--no-sampling", *flags))
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with subprocess.Popen(command, **pipes, text=True, env=self.env, process_group=0) as process:
            try:
                said = ""
                while stage not in said:
                    line = process.stderr.readline()
                    assert line, said
                    said += line
                yield process
            finally:
                process.kill()


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


@contextmanager
def outside_client(server):
    """One endless request of somebody else's. Yields the times at which its tokens came."""
    arrivals, done = [], threading.Event()
    body = {"model": "any", "prompt": "hello", "max_tokens": 100_000, "stream": True, "ignore_eos": True}

    def read():
        with server.open("POST", "/v1/completions", body) as response:
            while not done.is_set() and (line := response.readline()):
                if line.startswith(b"data: {"):
                    arrivals.append(time.monotonic())

    reader = threading.Thread(target=read)
    reader.start()
    try:
        while not arrivals:
            time.sleep(0.01)
        yield arrivals
        assert reader.is_alive(), "the request was dropped"
    finally:
        done.set()
        reader.join()


def _insert(database, table, rows):
    columns = [
        (name, required) for _, name, _, required, *_ in database.execute(f"pragma table_info({table})")
    ]
    values = [[row.get(name, 0 if required else None) for name, required in columns] for row in rows]
    database.executemany(f"insert into {table} values ({','.join('?' * len(columns))})", values)


def plant(export, pids):
    with closing(sqlite3.connect(export)) as database, database:
        (duration,) = database.execute("select duration from ANALYSIS_DETAILS").fetchone()
        ids = {name: 10**6 + n for n, name in enumerate(dict.fromkeys([*STEP, "cudaLaunchKernel_v7000"]))}
        _insert(database, "StringIds", [{"id": number, "value": name} for name, number in ids.items()])
        kernels, calls, spacing = [], [], STEP_NS // (len(STEP) + 2)
        for pid in pids:
            for step in range(0, duration, STEP_NS):
                for place, name in enumerate(STEP):
                    start, number = step + place * spacing, len(calls) + 1
                    names = dict.fromkeys(("demangledName", "shortName"), ids[name])
                    span = {"start": start + 9000, "end": start + spacing, "correlationId": number}
                    kernels.append({**span, **names, "globalPid": pid << 24, "streamId": 7, "gridX": 1})
                    span = {"start": start, "end": start + 5000, "correlationId": number}
                    calls.append(
                        {**span, "globalTid": pid << 24 | pid, "nameId": ids["cudaLaunchKernel_v7000"]}
                    )
        _insert(database, "CUPTI_ACTIVITY_KIND_KERNEL", kernels)
        _insert(database, "CUPTI_ACTIVITY_KIND_RUNTIME", calls)


if __name__ == "__main__":
    plant(sys.argv[1], list(map(int, sys.argv[2:])))
