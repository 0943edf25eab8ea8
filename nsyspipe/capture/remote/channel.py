"""Messages over a pair of pipes: a line of JSON, then as many raw bytes as its `size` says."""

import json
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any

Message = dict[str, Any]

MAX_BYTES = 16 << 20  # of a line or a payload
PING_SECONDS = 0.2
# Neither ssh's server nor a container engine always tells that the other end has gone.
SILENCE_SECONDS = 30
INTERRUPTED = "it was interrupted."  # the error of a job that has obeyed Ctrl-C


class Channel:
    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming, self._outgoing = incoming, outgoing
        self._sending = threading.Lock()

    def send(self, kind: str, payload: bytes = b"", **values: Any) -> None:
        """A broken connection shows where it is read, so this never fails."""
        line = json.dumps({"kind": kind, "size": len(payload), **values}).encode()
        with self._sending, suppress(OSError, ValueError):
            self._outgoing.write(line + b"\n" + payload)
            self._outgoing.flush()

    def __iter__(self) -> Iterator[Message]:
        """Ends with the connection, or at the first thing that is no whole message."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            while (message := json.loads(self._incoming.readline(MAX_BYTES)))["size"] in range(MAX_BYTES):
                payload = self._incoming.read(message["size"])
                if len(payload) < message["size"]:
                    return
                yield message | {"payload": payload}
