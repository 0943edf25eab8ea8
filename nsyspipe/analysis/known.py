"""What a capture's manifest tells about the steps, so that it need not be guessed from the trace."""

from dataclasses import dataclass
from typing import Self

from nsyspipe.servers import server_named
from nsyspipe.servers.generic import has_any
from nsyspipe.trace.manifest import Manifest

COUNTING_NOISE = 1.15  # in the tokens a step: counters are read apart, and prefills give tokens too


@dataclass(frozen=True)
class Prompts:
    """A capture of prefill sends these together, waits for their first tokens, and sends the next round."""

    requests: int
    tokens: int  # of all of them
    chunk: int | None  # the most that one step takes

    @property
    def steps(self) -> int:
        return -(-self.tokens // (self.chunk or self.tokens))


@dataclass(frozen=True)
class Known:
    always_busy: bool = False  # requests were running throughout the window
    decode_node: bool = False  # new requests arrive already prefilled
    speculates: bool = False
    most_requests: int | None = None  # in one step
    prompts: Prompts | None = None
    idle_ranks: frozenset[int] = frozenset()  # their steps are empty, and only serve other replicas

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> Self:
        server, flags = server_named(manifest.server), manifest.flags
        limit = flags.get("max_running_requests")
        prompts = None
        if manifest.phase == "prefill" and manifest.prefill_tokens:
            prompts = Prompts(manifest.batch or 1, manifest.prefill_tokens, manifest.prefill_chunk)
        return cls(
            prompts=prompts,
            most_requests=limit if type(limit) is int and 0 < limit < 2**31 else None,
            # A manifest that does not say has a batch only if its capture sent the requests.
            # A load of prefills rests between its prompts.
            always_busy=manifest.phase == "decode"
            and bool(manifest.batch if manifest.own_load is None else manifest.own_load),
            idle_ranks=frozenset(manifest.idle_ranks),
            decode_node=has_any(flags, server.decode_node),
            speculates=(manifest.tokens_per_step or 1) > COUNTING_NOISE
            or any(name.partition(".")[0] in server.speculation_flags for name in flags if flags[name]),
        )
