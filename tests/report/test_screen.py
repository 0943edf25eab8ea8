"""The default output: one screen, in any terminal. NSYSPIPE_MORE_TRACES may list further folders to try."""

import fcntl
import os
import pty
import re
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import pytest
from msgspec.structs import replace
from rich.cells import cell_len

import nsyspipe
from nsyspipe.report.document import Bar, Section, Table
from nsyspipe.report.screen import SCREEN_LINES, one_screen
from nsyspipe.report.terminal import as_text
from nsyspipe.result import LINES, Finding, Jump, Notice, Speculation
from tests.builder import MS, US, Model, Op, Server, step
from tests.samples import TRACES
from tests.simulated_glm5 import simulate

CAPTURE = TRACES / "servers" / "sglang_no_overlap"
FOLDERS = [TRACES / name for name in ("servers", "captured", "architectures")]
FOLDERS += map(Path, filter(None, os.environ.get("NSYSPIPE_MORE_TRACES", "").split(os.pathsep)))
RECORDINGS = [
    *(path for folder in (TRACES, *FOLDERS) for path in folder.glob("*.[xg]z")),
    *(manifest.parent for folder in FOLDERS for manifest in folder.glob("*/manifest.json")),
]
STYLE = r"\x1b\[[\d;]*m"


def fitted(result, width):
    lines = as_text(one_screen(result, width), width).split("\n")
    assert len(lines) <= SCREEN_LINES
    assert max(map(cell_len, lines)) <= width
    return lines


def words(lines):
    return "".join("".join(lines).split())


@pytest.fixture(scope="module")
def result():
    return nsyspipe.attribute(CAPTURE).document


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(RECORDINGS), ids=lambda path: path.name)
def test_every_recording_fits_with_its_whole_first_cure(path):
    result = nsyspipe.attribute(path).document
    for width in (80, 100, 120):
        screen = words(fitted(result, width))
        for text in (*(each.advice for each in result.findings[:1]), *(w.text for w in result.warnings)):
            assert words(text) in screen
        assert all(finding.id in screen for finding in result.findings)
    fitted(result, 60)
    if result.step_count and path.parent.name == "servers":
        asked = nsyspipe.attribute(path, by="batch", step="slowest").document
        for width in (60, 80):
            fitted(replace(asked, step=None), width)
            fitted(replace(asked, groups=[]), width)


@pytest.mark.slow
def test_the_floor_and_the_culprit_come_first(tmp_path):
    trace = simulate()[0].write(tmp_path / "glm5.sqlite")
    model = {"model": TRACES / "models" / "glm-5-nvfp4", "gpu": "RTX PRO 6000 Server", "context": 1024}
    lines = fitted(nsyspipe.attribute(trace, step_ms=95, **model).document, 80)
    assert re.findall(r"\d+\.?\d*", lines[0]) == ["95.0", "28", "3.45"]
    assert float(re.search(r"bulk_copy.* ([\d.]+) ms", lines[3])[1]) == pytest.approx(39, rel=0.01)


def test_the_ledger_has_no_empty_line_and_sums_to_the_step(result):
    rows = [line.split() for line in fitted(result, 120)]
    shown = [
        (row[0], float(row[1]), row[3].count("█"))
        for row in rows
        if row and row[0] in LINES and row[1] != "operator"
    ]
    assert {line for line, _, _ in shown} == {line for line, ms in result.ledger.items() if ms}
    assert sum(ms for _, ms, _ in shown) == pytest.approx(result.step_ms, abs=0.005)
    assert shown[:2] == [("host_gap", 1.667, 20), ("gemm", 1.117, 13)]


def test_a_step_that_the_trace_contradicts_has_its_warning_beside_it():
    result = nsyspipe.attribute(TRACES / "servers" / "vllm_piecewise", step_ms=2).document
    assert result.findings[0].ms > result.measured_ms
    lines = fitted(result, 100)
    assert lines[0].startswith("A decode step takes 2.00 ms")
    assert lines[1].startswith("Warning: The traced step exceeds the measured one")
    assert sum("exceeds the measured" in line for line in lines) == 1


def test_the_headline_counts_slow_steps_that_the_measured_step_missed():
    result = nsyspipe.attribute(TRACES / "servers" / "sglang_hovering").document
    headline_ms = float(re.search(r"[\d.]+", fitted(result, 100)[0])[0])
    assert result.measured_ms < result.findings[0].ms < headline_ms <= result.step_ms


@pytest.mark.parametrize("width", [60, 80, 120])
@pytest.mark.parametrize("length", [10, 60, 2000])
def test_any_number_of_findings_and_warnings_fits(result, width, length):
    text = "some 文字 " * length
    crowded = replace(
        result,
        findings=[Finding(f"fault_{number}", 1.0, number, text, text) for number in range(14)],
        warnings=[Notice(f"doubt_{number}", text) for number in range(12)],
        ledger=dict.fromkeys(LINES, result.step_ms / len(LINES)),
    )
    screen = "".join(fitted(crowded, width))
    assert "fault_0" in screen
    assert "arning" in screen


@pytest.mark.parametrize("width", [60, 80, 120])
def test_a_large_sweep_fits_with_its_ends_and_its_largest_jump(width):
    result = nsyspipe.attribute(TRACES / "layouts" / "sglang_sweep").document
    groups = [
        replace(
            result.groups[1],
            batch=batch,
            tokens=batch + 1,
            context=context,
            measured_ms=1234.5,
            ledger=dict.fromkeys(LINES, 100.0),
            jump=Jump("padding", 99.0 if (batch, context) == (255, 8192) else 1.0),
            finding="prefill_interference" if batch < 1023 else None,
        )
        for context in (1024, 8192, 131072)
        for batch in (127, 255, 511, 1023)
    ]
    crowded = replace(result, groups=groups, speculation=Speculation(1.0, 2.0, 2.5, 4.0))
    rows = {line.split()[0]: line.split()[1:] for line in fitted(crowded, width) if re.match(r"  \w", line)}
    shown = list(zip(rows["batch"], rows["context"], strict=True))
    assert {("127", "1,024"), ("255", "8,192"), ("1,023", "131,072")} <= set(shown)


def test_the_headline_says_which_sizes_are_not_the_traces():
    def headline(*arguments, **options):
        return " ".join(fitted(nsyspipe.attribute(*arguments, **options).document, 120)[:2])

    assert "batch 1 (64 in the floor)" in headline(CAPTURE, batch=64)
    assert "in the floor" not in headline(TRACES / "layouts" / "sglang_dp2")
    assert "less than its floor" in headline(CAPTURE, context=2**20)
    assert "at least 16 tokens" in headline(TRACES / "servers" / "sglang_hovering", phase="prefill")


def test_a_narrow_terminal_cuts_names_and_never_figures():
    table = Table([["line", "ms", "", "kernel"], ["gemm", "12345.678", Bar(1), "k" * 200]], "<><~")
    assert re.fullmatch(r"  gemm  12345.678  █+  k+…", as_text([Section(None, [table])], 50).split("\n")[1])
    figures = [f"{number}.000" for number in range(1000, 1020)]
    wide = as_text([Section(None, [Table([figures, figures], ">" * 20)])], 50)
    assert wide.split() == 2 * figures


def test_full_adds_the_details(cli):
    brief, full = (cli("attribute", CAPTURE, *flags).stdout for flags in ([], ["--full"]))
    assert brief.count("\n") <= SCREEN_LINES < full.count("\n")
    assert brief.split("\n")[:6] == full.split("\n")[:6]
    assert ("attention block" in brief, "attention block" in full) == (False, True)


def in_a_terminal(*arguments, columns, **environment):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 40, columns, 0, 0))
    inherited = {key: value for key, value in os.environ.items() if "COLOR" not in key and key != "COLUMNS"}
    output = b""
    with subprocess.Popen(
        [sys.executable, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=theirs,
        stderr=theirs,
        env=inherited | {"TERM": "xterm-256color"} | environment,
    ) as process:
        os.close(theirs)
        with (
            suppress(OSError),
            os.fdopen(ours, "rb", 0) as terminal,
        ):  # reading fails once the other end closes
            while chunk := terminal.read(4096):
                output += chunk
    assert process.returncode == 0
    return output.decode()


def after_the_progress(output):
    return output.rpartition("\x1b[2K")[2]


@pytest.mark.slow
def test_a_terminal_gets_colour_and_its_width_and_names_stay_text(tmp_path):
    hostile = "\x1b]0;x\x07[red]:smile:[/]\x9b2J"
    server = Server()
    for _ in range(4):
        step(server, Model())
        server.launch([Op(hostile, 500 * US)])
        server.host(MS)
    trace = server.write(tmp_path / "\x1b[2J.sqlite")
    output = in_a_terminal("-m", "nsyspipe", "attribute", trace, columns=72)
    assert "\x1b[2J" not in output
    coloured = after_the_progress(output)
    plain = re.sub(STYLE, "", coloured)
    assert re.search(STYLE + "█", coloured)
    assert r"\x1b]0;x\x07[red]:smile:[/]\x9b2J" in plain
    assert all(line.isprintable() for line in plain.split("\r\n"))
    assert 60 < max(map(len, plain.split("\r\n"))) <= 72


@pytest.mark.slow
def test_a_terminal_without_colour_or_unicode():
    limits = {"NO_COLOR": "1", "PYTHONIOENCODING": "ascii"}
    output = after_the_progress(in_a_terminal("-m", "nsyspipe", "attribute", CAPTURE, columns=80, **limits))
    assert "####" in output
    assert set(re.findall(STYLE, output)) <= {"\x1b[0m", "\x1b[1m", "\x1b[2m"}


@pytest.mark.slow
def test_long_work_shows_its_stage_on_a_terminal_only():
    program = """if True:
        import logging, time
        from nsyspipe.cli.progress import QUIET_SECONDS, progress
        with progress("first"):
            logging.getLogger("nsyspipe.part").info("second [red]")
            time.sleep(QUIET_SECONDS + 2)
    """
    output = in_a_terminal("-c", program, columns=80)
    assert "second [red]" in output
    assert after_the_progress(output) == ""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).stderr == b""
