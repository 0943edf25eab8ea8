"""The first code to run on the far side. It is sent as text, unpacks the recorder, runs it and removes it."""

import io
import os
import shutil
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import IO

# A login script may print before this.
GREETING = "nsyspipe recorder on"
# What `python -c` is given. It must be short: it is on the command line.
LOADER = (
    'import json, os; orders = os.fdopen(os.dup(0), "rb"); exec(json.loads(orders.readline())); boot(orders)'
)


def boot(orders: IO[bytes]) -> None:
    # The programs that we start must neither read the connection, write to it, nor keep it open.
    answers = os.fdopen(os.dup(1), "wb")
    with Path(os.devnull).open("r+b") as nothing:
        os.dup2(nothing.fileno(), 0)
        os.dup2(nothing.fileno(), 1)
    answers.write(f"\n{GREETING} {sys.platform} {os.uname().machine}\n".encode())
    answers.flush()
    if not (size := orders.readline()):
        return
    try:
        scratch = Path(tempfile.mkdtemp(prefix="nsyspipe-remote-"))
    except OSError as error:
        sys.exit(f"The recorder needs a folder that it may write to, such as /tmp: {error.strerror}.")
    code = scratch / "recorder"
    try:
        zipfile.ZipFile(io.BytesIO(orders.read(int(size)))).extractall(code)
        for program in code.glob("bin/*"):
            program.chmod(0o700)
        sys.path.insert(0, str(code))
        from nsyspipe.capture.remote.recorder import serve

        serve(orders, answers, scratch)
    except (OSError, zipfile.BadZipFile) as error:
        print(f"The recorder cannot run in {scratch.parent}: {error}.", file=sys.stderr, flush=True)
    finally:
        shutil.rmtree(code, ignore_errors=True)
        with suppress(OSError):  # a capture that could not be sent stays
            scratch.rmdir()
    os._exit(0)  # Python would wait for the thread that reads the connection
