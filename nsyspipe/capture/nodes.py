"""How the recorders of a server that spans machines keep in step. Alone, a capture waits for nobody.

nsys on a node needs only that node's ranks to be still, with their GPUs drained. So nodes take turns to hold
their ranks. The other nodes run freely meanwhile, and are therefore never the ones that a collective waits
for: stop/hold.py levels one node as it would a whole server. Without turns, as when the connection is lost,
it is still safe: a node that cannot drain lets go and tries again.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from nsyspipe.errors import NsyspipeError


@dataclass(frozen=True)
class Meeting:
    values: list[Any]  # what each node brought
    clocks_ns: list[int]  # what each node's wall clock showed at one moment


class Nodes:
    """Every node runs the same capture, and so comes to the same meetings. Only the leader sends requests."""

    count = 1
    index = 0  # in the order in which the user named them
    leader = 0
    clock_offset_ns = 0  # the leader's wall clock less ours, at the last `from_leader`

    @property
    def follows(self) -> bool:
        return self.index != self.leader

    @property
    def number(self) -> int:
        """The leader is node 0."""
        return self.index + (self.index < self.leader) if self.follows else 0

    def meet(self, value: Any = None) -> Meeting:
        """Wait until every node has come as far. Raises NsyspipeError if one has failed."""
        return Meeting([value], [0])

    def turn(self) -> AbstractContextManager[None]:
        """No other node holds its ranks during the block."""
        return nullcontext()

    def from_leader(self, value: Any) -> Any:
        """`value` travels as JSON."""
        meeting = self.meet(value)
        self.clock_offset_ns = meeting.clocks_ns[self.leader] - meeting.clocks_ns[self.index]
        return meeting.values[self.leader]

    def choose_leader(self, server_name: str | None, takes_requests: bool, own_load: bool) -> None:
        names, taking = zip(*self.meet([server_name, takes_requests]).values, strict=True)
        if len(known := sorted(set(filter(None, names)))) > 1:
            raise NsyspipeError(f"these are no nodes of one server: they run {' and '.join(known)}.")
        if own_load and sum(taking) > 1:
            raise NsyspipeError(
                f"{sum(taking)} of the nodes take requests of their own, so one load would leave some idle. "
                "Capture them one by one, or together with --no-load or --load-command."
            )
        self.leader = taking.index(True) if any(taking) else 0
