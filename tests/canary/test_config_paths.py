"""The rest of what a config can say, on a one-file server with a forked worker."""

import json
import sys
import textwrap

import pytest

from nsyspipe.canary.control.logs import read_report

pytest.importorskip("torch")
pytestmark = pytest.mark.slow

SERVER = """
import multiprocessing, sys
import torch
from types import SimpleNamespace

POOLS = {"k": torch.zeros(32, 4), "v": torch.zeros(32, 4)}

def shifted(batch):
    return batch.rows + 1, None

class Engine:
    @staticmethod
    def step(rows, *, scale=1.0):
        for pool in POOLS.values():
            pool[rows + 1] += scale

    @classmethod
    def allocate(cls, page):
        return [page]

def work():
    Engine.step(torch.tensor([1]))
    for page in Engine.allocate(3):
        POOLS["k"][4 * page : 4 * page + 5] = 9
    Engine.step(torch.tensor([2]), scale=2.0)
    POOLS["v"] = POOLS["v"].clone()
    Engine.step(torch.tensor([3]))
    print(POOLS["v"].sum().item(), flush=True)

worker = multiprocessing.get_context("fork").Process(target=work)
worker.start()
worker.join()
sys.exit(worker.exitcode)
"""
CONFIG = """
hook = "server:Engine.step"
when = "scale"
[pools.cache]
buffers = "POOLS"
rule = "__main__:shifted"
batch = { rows = "rows" }
page_slots = 4
[[declare]]
hook = "server:Engine.allocate"
pages = "result"
"""


def test_own_rule_globals_a_declared_result_and_a_replaced_buffer(tmp_path, cli_process):
    (tmp_path / "server.py").write_text(SERVER)
    (config := tmp_path / "c.toml").write_text(CONFIG)
    run = ["canary", "run", "--config", config, "--logs", tmp_path / "logs", "--"]
    done = cli_process(*run, sys.executable, tmp_path / "server.py")
    assert (done.returncode, done.stdout) == (0, "16.0\n")
    report = json.loads(cli_process("canary", "report", tmp_path / "logs", "--json").stdout)
    assert [(one["step"], one["layer"], one["slot"]) for one in report["findings"]] == [(1, 0, 16)]
    assert "`POOLS` is now other memory" in report["problems"][0]
    assert report["ranks"][0]["steps"] == 2


KINDS_SERVER = """
import torch

CACHE, NOTHING = torch.zeros(8, 4), None

class Engine:
    def step(self, rows, size):
        CACHE[rows] += 1

    def prefill(self, rows):
        pass

for row in (1, 3):
    Engine().step([row, row + 1], 2)
    Engine().prefill([7])
print(CACHE.sum().item())
"""
KINDS_CONFIG = """
hook = "server:Engine.step"
when = "size"
batch = { size = "size", out_cache_loc = "rows" }
pools.k = { buffers = "CACHE", rule = "paged", page_slots = 1 }
declare = { hook = "server:Engine.prefill", slots = "rows" }
eager = { call = "self.step(rows, size)", keep = [] }
"""


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("", "", None),
        ('"CACHE"', '"NOTHING"', "`NOTHING` is None, but must be a tensor, or a list or dict"),
        ('loc = "rows"', 'loc = "NOTHING"', "`NOTHING` is None, but must be a tensor or a list of integers"),
        ('size = "size"', 'size = "rows"', "`rows` is a list, but must be one whole number"),
        ("page_slots = 1", 'page_slots = "CACHE"', "`CACHE` is a Tensor, but must be one whole number"),
        ('slots = "rows"', 'slots = "self.step"', "`self.step` is a method, but must be a tensor or a list"),
        ("keep = []", 'keep = "rows"', "`rows` is a list, but must be a tensor"),
        ('"paged"', '"__main__:absent"', "rule `__main__:absent` does not resolve"),
        ('"paged"', '"__main__:NOTHING"', "`__main__:NOTHING` is None, but must be a function"),
        ('when = "size"', 'when = "self.prefill"', "`self.prefill` is a function, which is always true"),
        ('when = "size"', 'when = "not CACHE.any"', "`CACHE.any` is a function, which is always true"),
    ],
)
def test_a_path_to_the_wrong_kind_of_thing_is_named(tmp_path, cli_process, old, new, cause):
    (tmp_path / "server.py").write_text(KINDS_SERVER)
    (config := tmp_path / "c.toml").write_text(KINDS_CONFIG.replace(old, new))
    run = ["canary", "run", "--config", config, "--logs", tmp_path / "logs", "--"]
    done = cli_process(*run, sys.executable, tmp_path / "server.py")
    assert (done.returncode, done.stdout) == (0, "16.0\n")
    report = read_report([tmp_path / "logs"])
    assert report["verdict"] == ("failed" if cause else "clean")
    if cause:
        assert cause in report["problems"][0]
        assert cause in done.stderr


STACKED_SERVER = """
import os, signal, subprocess, sys, time, torch
from pathlib import Path

class Engine:
    caches = [torch.zeros(2, 4, 8, 2, 4) for _ in range(3)]  # K and V of each layer

    def write(self, slots):
        for cache in self.caches:
            cache.flatten(1, 2)[:, slots] += 1

    def step(self, slots, also=lambda: None):
        self.write(slots)
        also()

    def transfer(self, slots):
        pass

engine, slots = Engine(), torch.tensor([9, 17])
"""
STACKED_CONFIG = """
hook = "server:Engine.step"
batch.out_cache_loc = "slots"
pools.k = { buffers = "self.caches", part = 0, rule = "paged", page_slots = 8 }
pools.v = { buffers = "self.caches", part = 1, rule = "paged", page_slots = 8 }
"""


@pytest.fixture
def stacked(tmp_path, cli_process):
    def run(script, more=""):
        (tmp_path / "server.py").write_text(STACKED_SERVER + textwrap.dedent(script))
        (config := tmp_path / "c.toml").write_text(STACKED_CONFIG + more)
        options = ["--config", config, "--logs", tmp_path / "logs"]
        done = cli_process("canary", "run", *options, "--", sys.executable, tmp_path / "server.py")
        return done, read_report([tmp_path / "logs"])

    return run


def places(report):
    return [(one["step"], one["pool"], one["layer"], one["slot"]) for one in report["findings"]]


def test_buffers_that_stack_keys_and_values(stacked):
    _, report = stacked("""
        engine.step(slots)
        engine.step(slots + 1, lambda: engine.caches[2][1, 3, 5].fill_(1))
    """)
    assert places(report) == [(1, "v", 2, 29)]


@pytest.mark.parametrize("field", ["out_cache_loc", "tokens"])
def test_an_own_rule_gets_its_lookup_table_whole_and_allows_a_padded_row_nothing(stacked, field):
    script = f"""
        TABLE, OTHER = torch.arange(32).flip(0), torch.zeros(32, 4)
        TOKENS, SIZE = torch.tensor([20, 25, 30]), 2
        def look_up(batch):
            return (batch.table[batch.{field}],)
        engine.step(slots, lambda: OTHER[6:12:5].add_(1))
        engine.step(slots + 1, lambda: OTHER[1:12:5].add_(1))
    """
    pool = f'buffers = "OTHER", rule = "__main__:look_up", batch = {{ table = "TABLE", {field} = "TOKENS" }}'
    _, report = stacked(script, f"batch.size = 'SIZE'\npools.other = {{ {pool} }}")
    assert (places(report), report["problems"]) == ([(1, "other", 0, 1)], [])


def test_a_crash_in_a_replay_is_not_clean_and_a_running_replay_is(stacked, tmp_path):
    done, report = stacked(f"""
        def report_and_crash():
            # A thread brings the log up to date, five times a second.
            logs = Path({str(tmp_path / "logs")!r})
            while not any('"progress", "steps": 1,' in log.read_text() for log in logs.glob("*.jsonl")):
                time.sleep(0.02)
            subprocess.run([sys.executable, "-m", "nsyspipe", "canary", "report", logs])
            os.kill(os.getpid(), signal.SIGKILL)
        engine.step(slots)
        engine.step(slots + 1, report_and_crash)
    """)
    assert done.stdout.startswith("CLEAN")
    assert report["verdict"] == "incomplete"
    assert "stops after 1 steps, with later ones unchecked" in report["problems"][0]


def test_a_report_during_the_first_replay_does_not_say_that_none_ran(stacked, tmp_path):
    done, report = stacked(f"""
        command = [sys.executable, "-m", "nsyspipe", "canary", "report", {str(tmp_path / "logs")!r}]
        engine.step(slots, lambda: subprocess.run(command))
    """)
    assert done.stdout.startswith("NOTHING WATCHED")
    assert "has begun its first step, which is not checked yet" in done.stdout
    assert report["verdict"] == "clean"


def test_a_transfer_announced_before_the_first_step(stacked):
    script = """
        engine.transfer([30])
        for step in range(4):
            engine.step(slots + step, lambda: step % 2 and engine.caches[0][0, 3, 6].add_(1))
    """
    _, report = stacked(script, 'declare = { hook = "server:Engine.transfer", slots = "slots", steps = 2 }')
    assert places(report) == [(3, "k", 0, 30)]


def test_a_hook_inside_compiled_code_switches_off_and_the_server_goes_on(stacked):
    script = """
        prefill = torch.compile(lambda slots: engine.write(slots), backend="eager", fullgraph=True)
        for step in range(2):
            prefill(slots + 4)
            engine.step(slots + step)
        print(engine.caches[0].sum().item())
    """
    done, report = stacked(script, 'declare = { hook = "server:Engine.write", slots = "slots" }')
    assert (done.returncode, done.stdout, report["verdict"]) == (0, "128.0\n", "failed")
    assert "`server:Engine.write` is hidden inside torch.compile" in report["problems"][0]
