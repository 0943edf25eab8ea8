"""The process of one rank."""

import ctypes
import os
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from nsyspipe.refserver.engine import Engine, SleepingEngine
from nsyspipe.refserver.messages import Command
from nsyspipe.refserver.scheduler import Scheduler
from nsyspipe.refserver.settings import Device, Settings, Shape

PR_SET_PDEATHSIG = 1
PR_SET_NAME = 15


def _set_title(libc: ctypes.CDLL, title: bytes) -> None:
    """Overwrite the command line in place, as the `setproctitle` package does for SGLang."""
    room = len(Path("/proc/self/cmdline").read_bytes())
    arguments = ctypes.c_void_p.in_dll(libc, "program_invocation_name")
    ctypes.memmove(arguments, title[: room - 1].ljust(room, b"\0"), room)
    libc.prctl(PR_SET_NAME, title, 0, 0, 0)


def _engine(settings: Settings, shape: Shape, rank: int, store: Path) -> Engine:
    if settings.device is Device.NONE:
        return SleepingEngine(settings.step_ms)
    from nsyspipe.refserver.torch_engine import TorchEngine

    return TorchEngine(settings, shape, rank, store)


def _lead(scheduler: Scheduler, front_end: Connection, followers: list[Connection]) -> None:
    commands: list[Command] = []
    while True:
        # The ranks' hosts meet before each step, as in SGLang's broadcast of new requests.
        for follower in followers:
            follower.recv()
            follower.send(commands)
        front_end.send(scheduler.iterate(commands))
        commands = [] if scheduler.busy else [front_end.recv()]
        while front_end.poll():
            commands.append(front_end.recv())


def _follow(scheduler: Scheduler, leader: Connection) -> None:
    while True:
        leader.send(None)
        scheduler.iterate(leader.recv())


def run_rank(
    settings: Settings,
    shape: Shape,
    replica: int,
    rank: int,
    store: Path,
    upstream: Connection,
    followers: list[Connection],
) -> None:
    """`upstream` leads to the HTTP process for rank 0, and to rank 0 for the others."""
    libc = ctypes.CDLL(None)
    libc.prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    place = b"_DP%d" % replica * (settings.dp > 1) + b"_TP%d" % rank * (settings.tp > 1)
    _set_title(libc, b"sglang::scheduler" + place)
    try:
        scheduler = Scheduler(settings, replica, rank, _engine(settings, shape, rank, store))
        if rank == 0:
            _lead(scheduler, upstream, followers)
        else:
            _follow(scheduler, upstream)
    except (EOFError, ConnectionError):
        pass
    except Exception:
        traceback.print_exc()
    finally:
        # An orderly exit would wait in NCCL for ranks that may be gone.
        sys.stderr.flush()
        os._exit(1)
