"""Whatever the config and the fault, the watched buffers end as they would without the canary."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

from nsyspipe.canary import Canary, Pool, Range, compressed, paged  # noqa: E402

LAYERS, PAGES, PAGE_BYTES = 3, 4, 128
SIZE = PAGES * PAGE_BYTES
# Slots in a page, and their ranges. At most one of them can be what the steps below write.
LAYOUTS = [
    (1, [Range("bfloat16", 64)]),
    (4, [Range("bfloat16", 16)]),
    (2, [Range("float8_e4m3fn", 40), Range("float32", 2)]),
    (8, [Range("uint8", 3)]),
]
ACTIONS = {
    "store": lambda target, value, buffer: target.fill_(value),
    "flip": lambda target, value, buffer: target.bitwise_xor_(1 << value % 2),
    "add": lambda target, value, buffer: target.add_(value),
    # As attention does, this makes what is written depend on all that the cache holds.
    "attend": lambda target, value, buffer: target.fill_(int(buffer[:, PAGE_BYTES:].sum()) % 256),
}
writes = st.lists(
    st.tuples(
        st.sampled_from(list(ACTIONS)),
        st.integers(0, LAYERS - 1),
        st.integers(0, SIZE // 16 - 1).map(lambda start: 16 * start) | st.integers(0, SIZE - 1),
        st.integers(1, 130),
        st.sampled_from([1, 1, 2, 16]),
        st.integers(0, 255),
    ),
    max_size=3,
)
slots = st.lists(st.integers(-1, 9), max_size=3)
steps = st.fixed_dictionaries(
    {
        "slots": slots,
        "length": st.integers(1, 2),
        "between": writes,
        "replay": writes,
        "eager": writes,
        "raises": st.sampled_from([None] * 6 + ["replay", "eager"]),
        "declare": st.none()
        | st.fixed_dictionaries({"slots": st.none() | slots, "steps": st.integers(0, 1)}),
    }
)
pools = st.fixed_dictionaries(
    {
        "rule": st.sampled_from(
            [paged(), compressed(2), None, lambda batch: (batch["out_cache_loc"], None, False)]
        ),
        "layers": st.sampled_from([None, [1], [0, 2]]),
        "exempt": st.sampled_from([None, [], [2]]),
        "sentinel_pages": st.sampled_from([[], [0]]),
    }
)
options = st.fixed_dictionaries(
    {
        "probe": st.booleans(),
        "between": st.booleans(),
        "min_batch": st.integers(0, 2),
        "rotate": st.none() | st.just(1),
        "rotate_every": st.integers(1, 2),
        "steps": st.none() | st.integers(1, 3),
        "eager_every": st.none() | st.just(1),
    }
)


def apply(buffer, chosen, raises=False):
    for action, layer, start, length, stride, value in chosen:
        ACTIONS[action](buffer[layer, start : start + length : stride], value, buffer)
    if raises:
        raise ZeroDivisionError


def serve(buffer, script, canary=None):
    for step in script:
        locations = torch.tensor(step["slots"], dtype=torch.int64, device=buffer.device)
        batch = {"out_cache_loc": locations, "seq_lens": torch.full_like(locations, step["length"])}
        replay, eager = (
            lambda key=key, step=step: apply(buffer, step[key], step["raises"] == key)
            for key in ("replay", "eager")
        )
        if canary and step["declare"]:
            canary.declare(**step["declare"])
        apply(buffer, step["between"])
        try:
            canary.replay(replay, batch, eager=eager) if canary else replay()
        except ZeroDivisionError:
            assert step["raises"] == "replay"


def test_the_buffers_end_as_if_unwatched(device, request):
    @given(st.sampled_from(LAYOUTS), pools, options, st.lists(steps, min_size=1, max_size=4), st.booleans())
    @settings(
        max_examples=400 if request.node.name.endswith("[cpu]") else 25,
        suppress_health_check=list(HealthCheck),
        deadline=None,  # a GPU compiles kernels
    )
    def check(layout, pool, settings, script, used):
        seeded = torch.Generator().manual_seed(0)
        alone = (torch.randint(0, 256, (LAYERS, SIZE), generator=seeded) * used).to(device, torch.uint8)
        watched = alone.clone()
        layers = watched.view(LAYERS, PAGES, PAGE_BYTES).unbind()
        geometry = dict(page_slots=layout[0], ranges=layout[1], page_bytes=PAGE_BYTES)
        if settings["eager_every"]:  # an eager run is undone in the layers that are watched
            chosen = pool["layers"] or range(LAYERS)
            script = [step | {"eager": [one for one in step["eager"] if one[1] in chosen]} for step in script]
        with Canary([Pool("p", layers, **pool, **geometry)], **settings) as canary:
            serve(watched, script, canary)
        serve(alone, script)
        start = PAGE_BYTES * len(pool["sentinel_pages"])
        assert torch.equal(watched[:, start:], alone[:, start:])

    check()
