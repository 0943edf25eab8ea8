"""A running server, as far as it can be known from outside."""

import re
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from nsyspipe.capture.processes import Process
from nsyspipe.capture.server.client import Client, NoAnswer
from nsyspipe.capture.server.settings import Flags, without_credentials
from nsyspipe.errors import NsyspipeError
from nsyspipe.servers import GENERIC, known_servers
from nsyspipe.servers.generic import ServerType
from nsyspipe.servers.routes import Counters, Reply, count

COUNTERS_TIMEOUT_S = 3  # they are also read while nsys records


@dataclass
class Server:
    front_end: Process = field(repr=False)  # its command line may hold keys
    type: ServerType = GENERIC
    client: Client | None = None  # takes the load: a router, if --url names one
    control: Client | None = None  # the server's own port, or else `client`
    load_refusal: str | None = None
    version: str | None = None
    served_name: str | None = field(default=None, repr=False)  # the model, as requests name it
    model_config: dict[str, Any] | None = None
    context_length: int | None = None
    tp: int | None = None
    replicas: int = 1  # data-parallel ones, on all nodes
    cache_tokens: int | None = None  # of one replica, where requests must reserve their share
    flags: Flags = field(default_factory=dict)
    speculative: bool | None = None  # None where that cannot be seen from outside
    decode_node: bool = False
    prefill_node: bool = False
    follower: bool = False  # a further node of a server that spans machines
    profile_folder: str | None = None  # for PyTorch traces, where it is fixed at launch
    profiles_front_end: bool = False
    last_load: tuple[float, int] | None = None  # when it was closed, and the requests that were not its own
    proven_request: dict[str, Any] | None = None  # a short one of ours that it has answered
    notes: list[str] = field(default_factory=list)

    @property
    def url(self) -> str | None:
        return self.client.url if self.client else None

    @property
    def model(self) -> str | None:
        return without_credentials(self.served_name) if self.served_name else None

    @property
    def prefill_chunk(self) -> int | None:
        return count(self.flags.get(self.type.prefill_chunk_flag or "")) or None

    def replica_for(self, request: int) -> int | None:
        """Which replica the request of this number is to ask for. A pair's router decides by itself."""
        is_routed = self.decode_node or self.prefill_node
        return request % self.replicas if self.replicas > 1 and not is_routed else None

    def require_load(self) -> Client:
        if self.load_refusal or not self.client:
            raise NsyspipeError(self.load_refusal)
        return self.client

    def counters(self, timeout_s: float = COUNTERS_TIMEOUT_S) -> list[Counters]:
        if not self.control:
            return []
        return self.type.read_counters(partial(self.control.ask, timeout_s=timeout_s), self.flags)

    def open_requests(self) -> int | None:
        """Running and queued ones, on all replicas. None if the server does not tell."""
        replicas = self.counters()
        return sum(replica.running + replica.waiting for replica in replicas) if replicas else None

    def pause_refusal(self) -> str | None:
        if not (routes := self.type.pause):
            able = " and ".join(server.title for server in known_servers().values() if server.pause)
            return f"only {able} have a pause that keeps requests."
        if not self.control:
            return self.load_refusal
        if tuple(map(int, re.findall(r"\d+", self.version or "")[:3])) < routes.safe_since:
            return f"the pause of this version ({self.version or 'unknown'}) may drop requests."
        try:
            reply = self.control.call(routes.probe)
        except NoAnswer as error:
            return str(error)
        if obstacle := self.type.pause_obstacle(reply.status, reply.json):
            return obstacle
        return None if reply.status in routes.probe_passes else self.why_refused(routes.probe.path, reply)

    def why_refused(self, path: str, reply: Reply) -> str:
        """Why an administrator's route said no, and the cure."""
        if reply.status == 401 and self.control:
            return f"{path} refused the key (401). {self.control.key_cure(admin=True)}"
        if reply.status == 403:
            return f"{path} is locked (403). {self.type.locked_routes}".strip()
        return f"{path} answered {reply.summary}."
