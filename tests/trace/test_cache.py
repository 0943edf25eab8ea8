import gzip
import os
import stat

import pytest

from nsyspipe.trace.readers.nsys import cache
from tests.trace.files import assert_same, manifest, read, refusal, sample

HEADER = b"NVIDIA Tegra Profiler Report 2031@2@1@7-"


@pytest.fixture
def exports(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "nsyspipe" / "exports"


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """Counts the runs of an nsys whose every export is a sample. A real report with kernels needs a GPU."""
    program, log = tmp_path / "nsys", tmp_path / "runs"
    program.write_text(
        f'#!/bin/sh\necho >> {log}\nwhile [ "$1" != -o ]; do shift; done\ncp {sample(tmp_path / "s")} "$2"\n'
    )
    program.chmod(0o700)
    monkeypatch.setenv("NSYSPIPE_NSYS", str(program))
    return lambda: len(log.read_text())


def fake_report(tmp_path, body):
    (tmp_path / "a.nsys-rep").write_bytes(HEADER + body)
    return tmp_path / "a.nsys-rep"


def test_a_report_is_exported_once_and_privately(tmp_path, exports, runs):
    report = fake_report(tmp_path, b"1")
    assert_same(read(report), read(tmp_path / "s"))
    read(report.rename(tmp_path / "moved"))
    assert runs() == 1
    assert [stat.S_IMODE(path.stat().st_mode) for path in (exports, *exports.iterdir())] == [0o700, 0o600]
    read(fake_report(tmp_path, b"2"))
    assert runs() == 2


def test_the_exports_used_longest_ago_make_room(tmp_path, exports, runs, monkeypatch):
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 2 * (tmp_path / "s").stat().st_size)
    for body in (b"1", b"2", b"1", b"3", b"1"):
        read(fake_report(tmp_path, body))
    assert (runs(), len(list(exports.iterdir()))) == (3, 2)
    for path in exports.iterdir():
        os.utime(path, (0, 0))
    read(fake_report(tmp_path, b"4"))
    assert len(list(exports.iterdir())) == 1


def test_a_cache_that_cannot_be_made_is_done_without(tmp_path, exports, runs):
    (tmp_path / "cache").write_text("a file")
    assert len(read(fake_report(tmp_path, b"1")).ranks) == 2


def test_without_nsys_the_message_says_which_is_needed(tmp_path, exports, monkeypatch):
    monkeypatch.setenv("NSYSPIPE_NSYS", str(tmp_path / "absent"))
    assert "nsys 2031.2" in refusal(fake_report(tmp_path, b""))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_real_nsys_exports_a_report_under_any_name(tmp_path, exports, report, pack):
    (tmp_path / "a b?#.bin").write_bytes(pack(report.read_bytes()))
    assert "no kernels. CUDA was not traced" in refusal(tmp_path / "a b?#.bin")
    assert len(list(exports.iterdir())) == 1


def test_a_report_that_real_nsys_cannot_export_leaves_nothing(tmp_path, exports, report):
    whole = report.read_bytes()
    message = refusal(fake_report(tmp_path, whole[len(HEADER) : len(whole) // 2]))
    assert "nsys 2031.2" in message and "cut short" in message and "at least as new" in message
    assert not list(exports.iterdir())


def export_beside_a_report(folder, export_age_s):
    """The export is of another recording than the report's."""
    folder.mkdir()
    report, export = fake_report(folder, b"1"), sample(folder / "a.sqlite", "graph_kvcast")
    os.utime(export, (0, report.stat().st_mtime - export_age_s))
    return export


@pytest.mark.parametrize(("export_age_s", "ranks"), [(3600, 2), (1, 1), (-60, 1)])
def test_an_export_loses_only_to_a_newer_report(tmp_path, exports, runs, export_age_s, ranks):
    export_beside_a_report(tmp_path / "in", export_age_s)
    trace = read(tmp_path / "in")
    assert (len(trace.ranks), trace.notices) == (ranks, ())


def test_a_captures_export_is_read_whatever_its_age(tmp_path, exports, runs):
    export = export_beside_a_report(tmp_path / "in", 3600)
    manifest(tmp_path / "in", ["a.sqlite"])
    assert_same(read(tmp_path / "in"), read(export))


def test_without_nsys_the_older_export_is_read_with_a_warning(tmp_path, exports, monkeypatch):
    monkeypatch.setenv("NSYSPIPE_NSYS", str(tmp_path / "absent"))
    export_beside_a_report(tmp_path / "in", 3600)
    trace = read(tmp_path / "in")
    assert (len(trace.ranks), [notice.id for notice in trace.notices]) == (1, ["skipped_file"])
