"""What a process's title, such as `sglang::scheduler_TP3`, says of its server, role and rank."""

import re
from dataclasses import dataclass

from nsyspipe.servers import GENERIC, known_servers
from nsyspipe.servers.generic import Role, ServerType


@dataclass(frozen=True)
class Title:
    text: str
    server: ServerType = GENERIC
    role: Role | None = None

    @property
    def rank(self) -> int | None:
        """The tensor-parallel rank. The names of PyTorch's trace files give it in the same ways."""
        match = re.search(r"(?<![A-Za-z])(?:TP|rank)[-_]?(\d{1,5})(?!\d)", self.text)
        return int(match[1]) if match else None

    @property
    def replica(self) -> int | None:
        """Its number under data parallelism. SGLang's `_MOE_DP1` is another division."""
        match = re.search(r"(?<!_MOE)_DP(\d{1,5})(?!\d)", self.text)
        return int(match[1]) if match else None

    @property
    def position(self) -> list[int]:
        """All its numbers, such as those of `_DP1_PP0_TP3`. Ranks are in their order."""
        return [int(number) for number in re.findall(r"_[A-Z]+(\d{1,6})", self.text)]

    @property
    def looks_like_rank(self) -> bool:
        """True also for an unknown server's process that has a rank in its title."""
        return self.role == "rank" or bool(re.search(r"_TP\d", self.text))


def read_title(text: str) -> Title:
    """`text` is a title, or the name of the program or module that a process runs."""
    text = text.strip(" \0")  # titles are padded
    for server in known_servers().values():
        for pattern, role in server.processes:
            if re.match(pattern, text):
                return Title(text, server, role)
    return Title(text)
