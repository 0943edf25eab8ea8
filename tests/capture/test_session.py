"""The real nsys, in each situation where its exit status misleads."""

import os
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from nsyspipe.capture.processes import read_process
from nsyspipe.capture.session import RECORDING, find_session, injection_library, launch_variables
from nsyspipe.errors import NsyspipeError
from nsyspipe.support.nsys import Command, export
from tests.capture.rig import NSYSPIPE
from tests.refserver.running import refserver

pytestmark = pytest.mark.slow


def session_of(server):
    rank = read_process(server.ranks[0])
    return find_session(rank, injection_library(rank), launch_variables(rank))


@pytest.fixture
def session(launched):
    return session_of(launched[1])


@pytest.fixture
def report(session, tmp_path):
    session.start(tmp_path / "report", [])
    return session.stop()


def test_a_start_in_an_unknown_session_would_succeed_and_is_not_tried(session, tmp_path):
    (other := session.temp / "other").mkdir()
    listed = session.run("sessions", "list").output.count("\n")
    for unknown in (replace(session, id="999999"), replace(session, temp=other)):
        with pytest.raises(NsyspipeError, match="cannot start: it is gone"):
            unknown.start(tmp_path / "report", [])
        with pytest.raises(NsyspipeError, match="made no report"):
            unknown.stop()
    assert session.run("sessions", "list").output.count("\n") == listed


def test_a_second_start_and_a_second_stop_are_errors(session, tmp_path):
    session.start(tmp_path / "first", [])
    with pytest.raises(NsyspipeError, match=f"cannot start: it is {RECORDING}"):
        session.start(tmp_path / "second", [])
    assert session.stop() == tmp_path / "first.nsys-rep"
    with pytest.raises(NsyspipeError, match=r"made no report: .*not allowed in this state"):
        session.stop()


def test_a_stop_that_succeeds_without_a_report_is_an_error(rig, tmp_path):
    with refserver(prefix=[*NSYSPIPE, "launch", "--"], env=rig.env) as server:
        session = session_of(server)
        armed = ("-s", "none", "--cpuctxsw=none", "-c", "cudaProfilerApi", "-o", str(tmp_path / "report"))
        assert session.run("start", f"--session={session.id}", *armed).status == 0
        with pytest.raises(NsyspipeError, match="No reports were generated"):
            session.stop()


def test_a_report_whose_folder_has_gone_is_found_where_it_landed(session, tmp_path):
    (folder := tmp_path / "gone").mkdir()
    session.start(folder / "report", [])
    folder.rmdir()
    assert session.stop().is_relative_to(session.temp)


def test_an_old_report_is_neither_replaced_nor_taken_for_the_new_one(session, tmp_path):
    (old := tmp_path / "report.nsys-rep").write_text("old")
    session.start(tmp_path / "report", [])
    assert session.stop().read_bytes().startswith(b"NVIDIA")
    assert old.read_text() == "old"


def test_a_session_that_was_shut_down_is_reported(rig, tmp_path):
    with refserver(prefix=[*NSYSPIPE, "launch", "--"], env=rig.env) as server:
        session = session_of(server)
        session.run("shutdown", f"--session={session.id}", "--kill=none")
        ran = rig.capture(server.pid, tmp_path)
    assert ran.returncode == 2
    assert "session has ended" in ran.stderr
    assert "start" not in rig.calls


def test_an_export_replaces_an_old_one_only_if_it_works(report, nsys, tmp_path):
    (target := tmp_path / "export.sqlite").write_text("old")
    (short := tmp_path / "short.nsys-rep").write_bytes(report.read_bytes()[:-100])
    with pytest.raises(NsyspipeError, match="cut short"):
        export(short, target, nsys)
    assert target.read_text() == "old"
    export(report, target, nsys)
    with closing(sqlite3.connect(target)) as database:
        assert database.execute("select duration from ANALYSIS_DETAILS").fetchone()[0] > 0


def test_a_valid_database_from_a_failed_export_is_not_kept(launched, report, tmp_path):
    """nsys leaves one when it meets the report of a newer version."""
    rig, _ = launched
    rig.before("export", f'"{rig.real_nsys}" "$@"; exit 1')
    with pytest.raises(NsyspipeError, match="a newer nsys recorded it"):
        export(report, tmp_path / "export.sqlite", rig.nsys)
    assert list(tmp_path.iterdir()) == [report]


def test_ctrl_c_just_as_an_export_has_made_its_folder_leaves_nothing(report, nsys, tmp_path, monkeypatch):
    def make_and_interrupt(*arguments, mkdir=os.mkdir):
        mkdir(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "mkdir", make_and_interrupt)
        export(report, tmp_path / "export.sqlite", nsys)
    assert list(tmp_path.iterdir()) == [report]


def test_keys_are_not_in_the_environment_that_nsys_records(monkeypatch):
    monkeypatch.setenv("NSYSPIPE_ADMIN_KEY", "secret")
    with Command(Path("/usr/bin/env"), [], {"GIVEN": "yes"}) as command:
        command.finish(30)
        variables = command.output().splitlines()
    assert ("GIVEN=yes" in variables, "NSYSPIPE_ADMIN_KEY=secret" in variables) == (True, False)
