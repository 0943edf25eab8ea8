"""Planted in a server's scheduler by costs.py: turns a tool on and off every few steps, and times the steps.

A trial begins when `trial.json` appears in the server's folder, and ends by writing `steps.json`. Its steps
come in pairs of blocks, one with the tool and one without, in random order.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

ORDER, RESULT = Path("trial.json"), Path("steps.json")


def _switch_canary():
    """Its hooks stand aside while a graph is being captured."""
    agent = sys.modules["_nsyspipe_canary.agent"]
    capturing = agent.capturing
    return lambda on: setattr(agent, "capturing", capturing if on else lambda: True)


def _trial(seconds, block, pid=None):
    switch = (lambda on: os.kill(pid, signal.SIGCONT if on else signal.SIGSTOP)) if pid else _switch_canary()
    seeded, pairs, deadline = random.Random(0), [], time.monotonic() + seconds
    last = time.time()
    while time.monotonic() < deadline:
        pair = {"began": last}
        for on in seeded.sample([False, True], 2):
            switch(on)
            steps_ms = pair["on" if on else "off"] = []
            for _ in range(block):
                yield
                steps_ms.append(1e3 * ((now := time.time()) - last))
                last = now
        pairs.append(pair | {"ended": last})
    switch(True)
    ORDER.write_text(json.dumps(pairs))
    ORDER.rename(RESULT)


def _steps():
    while True:
        for _ in range(20):
            yield
        if ORDER.exists():
            yield from _trial(**json.loads(ORDER.read_text()))


_clock = _steps()


def tick(_scheduler):
    next(_clock)
