"""Load a library into a running process: `python -m nsyspipe.capture.attach.inject LIBRARY PID`.

This is a program of its own, which nothing kills, because a tracer that dies halfway takes its target along.

The library is loaded by borrowing one of the process's threads. A thread that is stopped at random may hold
malloc's lock, so only one that is asleep is used.
"""

import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from nsyspipe.capture.attach import ptrace

# x86-64 system calls in which a thread waits for the outside world, and so holds none of libc's locks:
# poll, select, nanosleep, accept, recvfrom, recvmsg, clock_nanosleep, epoll_wait,
# pselect6, ppoll, epoll_pwait, accept4.
SLEEPS = {7, 23, 35, 43, 45, 47, 230, 232, 270, 271, 281, 288}
READ, FUTEX, RESTARTED = 0, 202, 219
FUTEX_WAIT_BITSET = 9  # what condition variables and semaphores wait with; libc's own locks use FUTEX_WAIT
SEARCH_SECONDS = 5


def _is_asleep(pid: int, thread: int) -> bool:
    with suppress(OSError, ValueError, IndexError):
        number, *arguments = Path(f"/proc/{pid}/task/{thread}/syscall").read_text().split()
        if int(number) == FUTEX:
            return int(arguments[1], 16) & 0x7F == FUTEX_WAIT_BITSET
        if int(number) == READ:  # malloc and the loader read files with their locks held
            source = Path(f"/proc/{pid}/fd/{int(arguments[0], 16)}")
            return source.is_socket() or source.is_fifo()
        return int(number) in SLEEPS or int(number) == RESTARTED
    return False


def inject(library: Path, pid: int) -> str | None:
    """Returns what went wrong, if anything."""
    deadline = time.monotonic() + SEARCH_SECONDS
    try:
        functions = ptrace.c_functions(pid)
        while time.monotonic() < deadline:
            # The main thread comes last: it gets the process's signals, and one would break off the call.
            threads = sorted((int(task.name) for task in Path(f"/proc/{pid}/task").iterdir()), key=pid.__eq__)
            for thread in threads:
                if _is_asleep(pid, thread):
                    with ptrace.stopped(thread) as borrowed:
                        if _is_asleep(pid, thread):  # it may have woken just before it was stopped
                            borrowed.load(library, functions)
                            return None
            time.sleep(0.01)
    except OSError as error:
        return str(error).splitlines()[0]
    return f"none of its threads slept within {SEARCH_SECONDS} s, so none could be borrowed safely"


if __name__ == "__main__":
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.SIG_IGN)
    sys.exit(inject(Path(sys.argv[1]), int(sys.argv[2])))
