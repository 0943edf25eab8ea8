"""The part of a capture that follows the recording."""

import pytest

from nsyspipe.api.capture import capture
from nsyspipe.capture.request import Request
from nsyspipe.capture.take import Taken


def test_ctrl_c_just_as_the_analysis_is_announced_says_how_the_server_is(tmp_path, capsys):
    def take(request, progress):
        (request.folder / "trace.nsys-rep").touch()
        announce = progress.stage

        def announce_and_interrupt(doing):
            announce(doing)
            raise KeyboardInterrupt

        progress.stage = announce_and_interrupt
        return Taken(True, "The server is well.", True)

    with pytest.raises(KeyboardInterrupt):
        capture(Request(None, tmp_path), take)
    assert capsys.readouterr().err.splitlines()[1:] == [
        "Interrupted while analysing.",
        "The server is well.",
        f"Kept in {tmp_path}: trace.nsys-rep.",
    ]
