"""Calling `dlopen` on a thread of another process, on x86-64, with nothing but ctypes.

The thread must be asleep in a system call. The called function returns to that same `syscall` instruction,
where ptrace stops it. So no code is overwritten, and no signal is raised that the process could notice.
"""

import ctypes
import os
import re
import signal
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

CONT, GETREGS, SETREGS, DETACH, SYSCALL = 7, 12, 13, 17, 24
GETREGSET, SETREGSET, SEIZE, INTERRUPT = 0x4204, 0x4205, 0x4206, 0x4207
TRACESYSGOOD, SYSCALL_STOP, EVENT_STOP = 1, signal.SIGTRAP | 0x80, 128
X86_XSTATE, XSTATE_BYTES = 0x202, 1 << 16
WAIT_ALL = 0x40000000
FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL)
SYSCALL_INSTRUCTION, GETPID, RED_ZONE = b"\x0f\x05", 39, 128
STACK_BYTES = 2 << 20  # a helper thread's own stack may be too small for the loader
READ_WRITE, PRIVATE_ANONYMOUS, MAP_FAILED = 3, 0x22, 2**64 - 1
DYNSYM = 11
REGISTERS = (
    "r15 r14 r13 r12 rbp rbx r11 r10 r9 r8 rax rcx rdx rsi rdi orig_rax rip cs eflags rsp ss "
    "fs_base gs_base ds es fs gs"
)


class _Registers(ctypes.Structure):
    _fields_ = [(name, ctypes.c_uint64) for name in REGISTERS.split()]


def _exported(library: Path) -> dict[bytes, int]:
    elf = library.read_bytes()
    table, size, count = struct.unpack_from("<Q10xHH", elf, 0x28)
    sections = [struct.unpack_from("<4xI16xQQI", elf, table + n * size) for n in range(count)]
    return {
        elf[(at := sections[strings][1] + name) : elf.index(0, at)]: address
        for kind, start, length, strings in sections
        if kind == DYNSYM
        for name, section, address in struct.iter_unpack("<I2xHQ8x", elf[start : start + length])
        if section
    }


def c_functions(pid: int) -> dict[str, int]:
    """The addresses of those that `Thread.load` calls. Before glibc 2.34, `dlopen` is in libdl."""
    maps = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes())
    found: dict[bytes, int] = {}
    for base, path in re.findall(r"(?m)^(\w+)-\w+ \S+ 0+ .*? (/.*/lib(?:c|dl)(?:-[\d.]+)?\.so[.\d]*)$", maps):
        symbols = _exported(Path(f"/proc/{pid}/root{path}"))
        found = {name: int(base, 16) + offset for name, offset in symbols.items()} | found
    try:
        return {name: found[name.encode()] for name in ("mmap", "munmap", "dlopen", "dlerror")}
    except KeyError:
        raise OSError("it has no GNU C library with dlopen") from None


def _ptrace(request: int, thread: int, address: int = 0, data: int = 0) -> None:
    if ctypes.CDLL(None, use_errno=True).ptrace(*map(ctypes.c_long, (request, thread, address, data))):
        raise OSError(f"ptrace failed: {os.strerror(ctypes.get_errno())}")


class Thread:
    """A stopped thread."""

    def __init__(self, thread: int) -> None:
        self._id = thread

    def _wait(self) -> tuple[int, bool]:
        """Returns the signal of the next stop, and whether that is only ptrace's own event."""
        status = os.waitpid(self._id, WAIT_ALL)[1]
        if not os.WIFSTOPPED(status):
            raise ProcessLookupError("it ended while the agent was being loaded")
        return os.WSTOPSIG(status), status >> 16 == EVENT_STOP

    def stop(self, running: bool) -> None:
        """Stop it where the kernel is about to restart an interrupted system call."""
        _ptrace(INTERRUPT, self._id)
        if not running:
            _ptrace(CONT, self._id)
        while not (stop := self._wait())[1]:
            _ptrace(INTERRUPT, self._id)
            _ptrace(CONT, self._id, data=stop[0])  # a signal of the process's own

    def _registers(self) -> _Registers:
        registers = _Registers()
        _ptrace(GETREGS, self._id, data=ctypes.addressof(registers))
        return registers

    def _set(self, registers: _Registers) -> None:
        _ptrace(SETREGS, self._id, data=ctypes.addressof(registers))

    def load(self, library: Path, functions: dict[str, int]) -> None:
        saved, vectors = self._registers(), ctypes.create_string_buffer(XSTATE_BYTES)
        span = (ctypes.c_uint64 * 2)(ctypes.addressof(vectors), XSTATE_BYTES)
        _ptrace(GETREGSET, self._id, X86_XSTATE, ctypes.addressof(span))
        with Path(f"/proc/{self._id}/mem").open("r+b", buffering=0) as file:
            memory, back = file.fileno(), saved.rip - len(SYSCALL_INSTRUCTION)
            if os.pread(memory, len(SYSCALL_INSTRUCTION), back) != SYSCALL_INSTRUCTION:
                raise OSError("its thread was not in a system call")

            def call(name: str, top: int, *arguments: int) -> int:
                registers = _Registers.from_buffer_copy(saved)
                for register, value in zip(("rdi", "rsi", "rdx", "rcx", "r8", "r9"), arguments, strict=False):
                    setattr(registers, register, value)
                registers.rsp = top // 16 * 16 - 8
                registers.rip, registers.rax, registers.orig_rax = functions[name], 0, -1  # -1: no restart
                os.pwrite(memory, struct.pack("Q", back), registers.rsp)
                self._set(registers)
                return self._await_return(saved.rip, registers.rsp + 8)

            try:
                own_stack = saved.rsp - RED_ZONE
                stack = call("mmap", own_stack, 0, STACK_BYTES, READ_WRITE, PRIVATE_ANONYMOUS, -1, 0)
                if stack == MAP_FAILED:
                    raise OSError("it has no memory left")
                path = bytes(library) + b"\0"
                top = stack + STACK_BYTES - len(path)
                os.pwrite(memory, path, top)
                loaded = call("dlopen", top, top, os.RTLD_NOW)
                why = b"" if loaded else os.pread(memory, 400, call("dlerror", top)).partition(b"\0")[0]
                call("munmap", own_stack, stack, STACK_BYTES)
            finally:
                self.stop(running=False)
                self._set(saved)
                _ptrace(SETREGSET, self._id, X86_XSTATE, ctypes.addressof(span))
        if not loaded:
            raise OSError(f"dlopen failed: {os.fsdecode(why)}")

    def _await_return(self, rip: int, rsp: int) -> int:
        passed = 0
        while True:
            _ptrace(SYSCALL, self._id, data=passed)
            number, is_event = self._wait()
            if number in FAULTS:  # it is not passed on, so the process never learns of it
                raise OSError(f"the call ended in {signal.Signals(number).name}")
            passed = 0 if is_event or number == SYSCALL_STOP else number
            if number == SYSCALL_STOP and ((now := self._registers()).rip, now.rsp) == (rip, rsp):
                # What the function returned is about to be taken for the number of a system call.
                result, now.orig_rax = now.orig_rax, GETPID
                self._set(now)
                _ptrace(SYSCALL, self._id)
                self._wait()
                return int(result)


@contextmanager
def stopped(thread: int) -> Iterator[Thread]:
    _ptrace(SEIZE, thread, data=TRACESYSGOOD)
    borrowed = Thread(thread)
    borrowed.stop(running=True)
    try:
        yield borrowed
    finally:
        _ptrace(DETACH, thread)
