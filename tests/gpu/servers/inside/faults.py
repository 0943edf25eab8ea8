"""Faults to plant in a real server, as in `SGLang(..., plant={"scheduler": "faults:stall"})`.

The function runs once a step, and is given the object at its place:

    scheduler   the scheduler, when it has taken in a step's result
    runner      what launches the model, when it has done so; in SGLang, only decode steps in a graph

It may be in any module that the server can import: add its folder with `env={"PYTHONPATH": ...}`.
"""

import functools
import itertools
import os
import pkgutil
import time
from pathlib import Path

_steps = itertools.count()


def plant(place, owner, method):
    """install.py appends a call of this to the servers' modules. Unless asked to, it changes nothing."""
    if name := os.environ.get(f"PLANT_{place.upper()}"):
        fault, original = pkgutil.resolve_name(name), getattr(owner, method)

        @functools.wraps(original)
        def with_fault(self, *arguments, **keywords):
            result = original(self, *arguments, **keywords)
            fault(self)
            return result

        setattr(owner, method, with_fault)


def stall(_scheduler):
    """3 ms of Python in every step."""
    end = time.perf_counter() + 0.003
    while time.perf_counter() < end:
        pass


def pause(_scheduler):
    """80 ms of Python in every 20th step."""
    end = time.perf_counter() + (0.08 if next(_steps) % 20 == 0 else 0)
    while time.perf_counter() < end:
        pass


def slow_until_profiled(_scheduler):
    """30 ms in every step, until a trace lies in the server's `profiles`."""
    if not any(Path("profiles").glob("*.json*")):
        time.sleep(0.03)


def sync(_runner):
    """Waits for the GPU, which defeats the overlap of scheduler and model."""
    import torch

    torch.cuda.current_stream().synchronize()


def corrupt_sglang_cache(runner):
    """Writes to slot 11777 of layer 5's K cache, 25 steps after `corrupt` appears in the server's folder."""
    if Path("corrupt").exists() and next(_steps) == 25:
        runner.model_runner.token_to_kv_pool.k_buffer[5][11777].fill_(3.0)
