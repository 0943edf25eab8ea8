"""How the recorders of a server that spans machines keep in step. Alone, a capture waits for nobody.

nsys on a node needs only that node's ranks to be still, with their GPUs drained. So nodes take turns to hold
their ranks. The other nodes run freely meanwhile, and are therefore never the ones that a collective waits
for: stop/hold.py levels one node as it would a whole server. Without turns, as when the connection is lost,
it is still safe: a node that cannot drain lets go and tries again.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Meeting:
    values: list[Any]  # what each node brought
    clocks_ns: list[int]  # what each node's wall clock showed at one moment


class Nodes:
    count = 1
    index = 0
    leader = 0  # the node that takes the requests

    @property
    def follows(self) -> bool:
        return self.index != self.leader

    def meet(self, value: Any = None) -> Meeting:
        """Wait until every node has come as far. Raises NsyspipeError if one has failed."""
        return Meeting([value], [0])

    def turn(self) -> AbstractContextManager[None]:
        """No other node holds its ranks during the block."""
        return nullcontext()
