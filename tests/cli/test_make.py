"""What the make targets run. `echo` stands in for the command, so no server is looked for."""

import subprocess

import pytest

from tests.samples import TRACES


def words_of(captures, *arguments):
    fixed = ["NSYSPIPE=echo", f"CAPTURES={captures}", "ARGS="]
    command = ["make", "--no-print-directory", "-o", "setup", *fixed, *arguments]
    return subprocess.run(
        command, cwd=TRACES.parent, capture_output=True, text=True, check=True
    ).stdout.split()


@pytest.mark.parametrize(
    ("arguments", "flags"),
    [
        (["capture"], ""),
        (["capture", "PID=7", "BATCH=8"], "--pid 7 --batch 8"),
        (["prefill"], "--phase prefill --context 8k"),
        (["prefill", "CONTEXT=1k,8k"], "--phase prefill --context 1k,8k"),
        (["sweep"], "--batch 1,8,32"),
        (["sweep", "CONTEXT=1k,8k"], "--context 1k,8k"),
        (["sweep", "BATCH=1,4", "CONTEXT=2k"], "--batch 1,4 --context 2k"),
    ],
)
def test_captures_get_their_flags(tmp_path, arguments, flags):
    command, option, folder, *given = words_of(tmp_path, *arguments)
    assert (command, option, folder.startswith(str(tmp_path))) == ("capture", "-o", True)
    assert sorted(given) == sorted(flags.split())


def test_the_newest_capture_may_be_a_sweep(tmp_path):
    for folder, newest in [("1", "1"), ("2/batch-1", "2"), ("2/batch-8", "2"), ("3", "3"), ("3/node-1", "3")]:
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "manifest.json").touch()
        assert words_of(tmp_path, "attribute") == ["attribute", str(tmp_path / newest)]
