"""What a watch sees, allows and refuses, on plain tensors."""

import json
import random
import sys
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow

from nsyspipe.canary import Canary, Pool, Range, Writes, compressed, paged  # noqa: E402
from nsyspipe.canary.control.text import render  # noqa: E402
from nsyspipe.canary.runtime import scanner  # noqa: E402


def batch(device, *slots):
    return {"out_cache_loc": torch.tensor(slots, dtype=torch.int64, device=device)}


def step(canary, buffer, *slots, also=None, **options):
    """A step that writes the slots it should, and does `also`."""

    def replay():
        buffer[list(slots)] += 1
        if also:
            also()

    canary.replay(replay, batch(buffer.device, *slots), **options)


def found(canary, *keys):
    return [tuple(one[key] for key in keys) for one in canary.report()["findings"]]


@pytest.fixture
def cache(device):
    return torch.zeros(32, 8, device=device)


@pytest.mark.parametrize("width", [3, 6, 700])
@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16", "float8_e4m3fn", "int8", "bool"])
def test_one_flipped_bit(device, dtype, width):
    dtype = getattr(torch, dtype)
    seeded = torch.Generator().manual_seed(width)
    raw = torch.randint(0, 256, (12, width * dtype.itemsize), dtype=torch.uint8, generator=seeded).to(device)
    flips = [(0, 0, 0), (11, raw.shape[1] - 1, 7), (6, raw.shape[1] // 2, 3)]
    with Canary([Pool("p", raw.view(dtype), None, page_slots=4)]) as canary:
        for slot, byte, bit in flips:
            canary.replay(lambda: raw[slot, byte].bitwise_xor_(1 << bit), None)  # noqa: B023
    assert found(canary, "step", "slot", "first_byte", "changed_bytes") == [
        (number, slot, slot * raw.shape[1] + byte, 1) for number, (slot, byte, _) in enumerate(flips)
    ]


def test_two_swapped_slots_and_a_changed_nan(cache):
    cache[4], cache[5], cache[9, 2] = 1.0, 2.0, torch.nan
    with Canary([Pool("p", cache, None, page_slots=4)]) as canary:
        canary.replay(lambda: cache[4:6].copy_(cache[4:6].flip(0)), None)
        canary.replay(lambda: None, None)
        canary.replay(lambda: cache.view(torch.int32)[9, 2].add_(1), None)
    assert found(canary, "step", "slot") == [(0, 4), (0, 5), (2, 9)]
    change = canary.report()["findings"][-1]["changes"][0]
    assert [change[key] for key in ("old", "new", "old_hex", "new_hex")] == [
        "nan",
        "nan",
        "7fc00000",
        "7fc00001",
    ]


def test_the_hash_has_a_key_of_its_own_for_every_word():
    keys = scanner.hash_keys(1 << 20)
    assert keys.unique().numel() == 1 << 20
    assert keys.all()


def test_stray_write_beside_an_allowed_slot(cache):
    with Canary([Pool("p", cache, paged(), page_slots=8)]) as canary:
        step(canary, cache, 9, also=lambda: cache[10, 3].fill_(0.5))
        step(canary, cache, 11, also=lambda: cache[9, 0].fill_(7))
        step(canary, cache, 12, also=lambda: cache[0].fill_(7))
    assert found(canary, "step", "verdict", "slot") == [(0, "aliasing", 10), (1, "aliasing", 9)]


def test_interleaved_ranges_and_bytes_of_no_slot(device):
    pages = torch.zeros(4, 32, dtype=torch.uint8, device=device)
    ranges = [Range("uint8", 8, stride=12), Range("float32", 1, offset=8, stride=12)]
    with Canary([Pool("p", pages, paged(), page_slots=2, ranges=ranges, page_bytes=32)]) as canary:
        canary.replay(lambda: pages[1, 12:24].fill_(9), batch(device, 3))
        canary.declare(pages=[2, 99, -1])
        pages[2] = 5
        canary.replay(lambda: pages[1, :26].fill_(9), batch(device, 2))
    assert found(canary, "step", "page", "slot", "first_byte", "last_byte") == [(1, 1, None, 56, 57)]


def test_rewriting_the_same_bytes_is_no_missing_write(cache):
    cache[5] = 3.0
    for probe, verdict in ((True, "clean"), (False, "gating")):
        with Canary([Pool("p", cache, paged())], probe=probe) as canary:
            canary.replay(lambda: cache[5].fill_(3.0), batch(cache.device, 5, 5, -1))
        report = canary.report()
        assert (report["verdict"], report["ranks"][0]["unchanged"]) == (verdict, 2 if probe else 0)


def test_the_eager_run_shows_a_write_that_is_missing_from_a_used_slot(cache):
    cache[5] = 3.0
    with Canary([Pool("p", cache, paged())], eager_every=1) as canary:
        canary.replay(lambda: None, batch(cache.device, 5), eager=lambda: cache[5].fill_(4))
    assert found(canary, "verdict", "cause", "slot") == [("gating", "missing", 5)]


def test_no_eager_run_while_a_transfer_may_land(cache):
    runs = []
    with Canary([Pool("p", cache, paged())], eager_every=1) as canary:
        canary.declare(slots=[20], steps=2)
        for slot in (1, 2, 3):
            step(canary, cache, slot, eager=lambda: (runs.append(slot), cache[slot].add_(1)))  # noqa: B023
    assert (runs, canary.report()["verdict"]) == ([3], "clean")


def test_as_many_layers_are_watched_as_fit(device):
    layers = torch.zeros(5, 64, 1536, device=device)  # 0.375 MiB each
    with Canary([Pool("p", layers.unbind(), None)], watch_mb=1) as canary:
        canary.replay(lambda: None, None)
    assert canary.report()["ranks"][0]["layers"] == {"p": {"0": 1, "1": 1}}


@pytest.fixture
def large(device, monkeypatch):
    """Two layers that `watch_mb=1` cuts into three stripes, of 11 or 12 slots."""
    if "nsyspipe.canary.runtime.kernels" in sys.modules:  # the interpreter takes long over each tile
        monkeypatch.setattr(
            "nsyspipe.canary.runtime.kernels.TILE_WORDS", 1 << (15 if device == "cpu" else 11)
        )
        monkeypatch.setattr(
            "nsyspipe.canary.runtime.kernels.COMPARED_WORDS", 1 << (14 if device == "cpu" else 9)
        )
    return torch.zeros(2, 35, 1 << 14, device=device)


@pytest.mark.parametrize("seed", range(3))
def test_stripes_allow_all_that_the_steps_since_their_last_turn_allowed(large, seed):
    seeded = random.Random(seed)
    pool = Pool("p", large.unbind(), paged())
    with Canary([pool], watch_mb=1, rotate_every=2, min_batch=2, steps=14) as canary:
        while not canary.report()["ranks"][0]["finished"]:
            slots, declared = seeded.sample(range(35), seeded.choice([1, 2, 2, 3])), seeded.randrange(35)
            if (chance := seeded.random()) < 0.4:
                canary.declare(slots=[declared] if chance > 0.1 else None)
                large[:, declared] += 1
            step(canary, large.transpose(0, 1), *slots)
    (rank,) = canary.report()["ranks"]
    assert (canary.report()["verdict"], rank["settings"]["stripes"]) == ("clean", 3)
    assert rank["layers"] == {"p": {"0": 8, "1": 6}}


@pytest.mark.parametrize(
    ("at", "slot", "steps", "expected"),
    [
        (3, 10, None, (3, 3, "replay")),  # in the stripe whose turn it is
        (3, 11, None, (2, 4, "between")),
        (3, 34, None, (3, 5, "between")),
        (5, 22, None, (4, 6, "between")),  # before the next layer's turn, every stripe is read
        (2, 22, 4, (1, 3, "between")),  # and so it is in the last step
    ],
)
def test_a_write_anywhere_in_a_striped_layer_is_found_with_its_steps(large, at, slot, steps, expected):
    with Canary([Pool("p", large.unbind(), paged())], watch_mb=1, rotate_every=2, steps=steps) as canary:
        for number in range(7):
            stray = lambda number=number: large[0, slot, 7].add_(number == at)  # noqa: E731
            step(canary, large.transpose(0, 1), 1 + number, also=stray)
    assert found(canary, "since_step", "step", "where", "layer", "slot") == [(*expected, 0, slot)]
    assert (f"{expected[0]} to {expected[1]}," in render(canary.report())) == (expected[0] < expected[1])


@pytest.mark.parametrize("width", [1, 4, 16])
@pytest.mark.parametrize("dtype", ["uint8", "float8_e8m0fnu"])
def test_scales_of_zero_are_no_missing_write(device, dtype, width):
    scales = torch.zeros(4, width, dtype=torch.uint8, device=device)
    with Canary([Pool("p", scales, paged(), ranges=[Range(dtype, width)])]) as canary:
        canary.replay(scales[1].zero_, batch(device, 1))
    report = canary.report()
    assert report["verdict"] == "clean"
    assert report["ranks"][0]["pools"][0]["narrow_ranges"] == 1


@pytest.mark.parametrize("skipped", [None, 1, 2])
def test_each_wide_range_of_a_due_slot_must_be_written(device, skipped):
    pages = torch.zeros(3, 2 * (1 + 40 + 16), dtype=torch.uint8, device=device)
    ranges = [Range("uint8", 1), Range("float8_e4m3fn", 40), Range("bfloat16", 8)]
    parts = [part.view(3, 2, -1)[1, 1] for part in pages.split([2, 80, 32], dim=1)]
    with Canary([Pool("p", pages, paged(), page_slots=2, ranges=ranges)]) as canary:
        canary.replay(lambda: [parts[one].fill_(7) for one in {0, 1, 2} - {skipped}], batch(device, 3))
    assert found(canary, "cause", "slot") == ([("missing", 3)] if skipped else [])
    assert [part.unique().tolist() for part in parts] == [[0 if one == skipped else 7] for one in range(3)]
    assert skipped or canary.report()["ranks"][0]["writes"] == 1


def test_a_cache_shaped_by_page_needs_no_ranges(device):
    cache = torch.zeros(4, 8, 2, 4, device=device)
    with Canary([Pool("p", cache, paged(), page_slots=8)]) as canary:
        step(canary, cache.flatten(0, 1), 9, 20, also=lambda: cache[3, 1, 1].fill_(1))
    assert found(canary, "cause", "page", "slot") == [("stray", 3, 25)]


def test_a_write_that_is_allowed_but_not_required(cache):
    pool = Pool("p", cache, lambda slots: Writes(torch.tensor(slots), required=False))
    with Canary([pool]) as canary:
        canary.replay(lambda: cache[3].add_(1), [3, 4])
    assert canary.report()["verdict"] == "clean"
    assert cache.sum(dim=1)[3:5].tolist() == [8, 0]


@pytest.mark.parametrize("fused", [True, False])
def test_another_ratio_with_int32_and_negative_padding(cache, fused):
    rule = compressed(3) if fused else lambda batch: compressed(3)(batch)
    given = {"out_cache_loc": [8, 13, 20, -1], "seq_lens": [3, 5, 6, 3]}
    given = {
        key: torch.tensor(values, dtype=torch.int32, device=cache.device) for key, values in given.items()
    }
    with Canary([Pool("p", cache, rule, exempt=[])]) as canary:
        for _ in range(2):
            canary.replay(lambda: cache[2:5:2].add_(1), given)
    assert found(canary, "cause", "slot") == [("not_due", 4), ("missing", 6)] * 2


def test_a_batch_of_many_rows(device):
    cache = torch.zeros(400, 2, device=device)
    with Canary([Pool("p", cache, paged(), page_slots=8)]) as canary:
        canary.replay(lambda: cache[1:299].fill_(1), batch(device, *range(1, 300)))
    assert found(canary, "cause", "slot") == [("missing", 299)]


def test_a_declared_write_is_allowed_once_and_only_outside(cache):
    with Canary([Pool("p", cache, paged(), page_slots=4)]) as canary:
        step(canary, cache, 1)
        canary.declare("p", slots=[8, 9, 1000])
        canary.declare(pages=torch.tensor([3]))
        cache[8] = cache[12:17] = 2
        step(canary, cache, 2, also=lambda: cache[9].fill_(2))
        cache[8] = 3
        step(canary, cache, 3)
    assert found(canary, "step", "where", "slot") == [(1, "between", 16), (1, "replay", 9), (2, "between", 8)]


def test_a_transfer_can_be_declared_for_several_steps(cache):
    with Canary([Pool("p", cache, paged())]) as canary:
        canary.declare(slots=[20], steps=2)
        for slot in (1, 2, 3):
            step(canary, cache, slot, also=lambda: cache[20].add_(1))
    assert found(canary, "step", "slot") == [(2, 20)]


def test_replays_of_a_wholly_declared_pool_do_not_count_as_checked(cache):
    pools = [Pool("p", cache, paged()), Pool("other", cache.clone(), None)]
    with Canary(pools) as canary:
        canary.declare("p", steps=2)
        for slot in (1, 2):
            step(canary, cache, slot, also=lambda: cache[20].add_(1))
        assert canary.report()["verdict"] == "incomplete"
        assert "checked no replay of pool p" in canary.report()["problems"][0]
        step(canary, cache, 3)
    report = canary.report()
    assert (report["verdict"], report["ranks"][0]["gaps"]) == ("clean", 1)
    assert report["ranks"][0]["layers"] == {"p": {"0": 1}, "other": {"0": 3}}
    assert any("or all declared" in limit for limit in report["cannot_rule_out"])


def test_sentinels_show_a_stray_zero_even_in_a_declared_gap(cache):
    cache[29] = 4.0
    with Canary([Pool("p", cache, paged(), page_slots=4, sentinel_pages=[0, -1])], between=False) as canary:
        step(canary, cache, 5)
        assert (cache[29] == 4).all()
        canary.declare(slots=[30])
        cache[10], cache[30] = 1.0, 0.0
        step(canary, cache, 6, also=lambda: cache[2].zero_())
    assert found(canary, "where", "cause", "slot") == [("between", "sentinel", 30), ("replay", "sentinel", 2)]
    assert cache.any(dim=1).nonzero()[:, 0].tolist() == [5, 6, 10, 29]


def test_rotation_names_the_layer_and_says_what_it_missed(device):
    layers = torch.rand(5, 16, 4).to(device)
    pool = Pool("p", layers.unbind(), paged(), layers=[0, 2, 4])
    with Canary([pool], rotate=2, rotate_every=2) as canary:
        for number in range(6):
            if number == 2:
                layers[2, 14] += 1
            step(canary, layers.transpose(0, 1), 1 + number, also=lambda: layers[4, 15].add_(1))
    assert found(canary, "step", "layer", "slot") == [(2, 2, 14), (2, 4, 15), (3, 4, 15)]
    report = canary.report()
    assert report["ranks"][0]["layers"] == {"p": {"0": 4, "2": 4, "4": 2}}
    assert "stray writes to p in layer 1, 3, never watched" in report["cannot_rule_out"]


def test_small_batches_are_skipped_and_the_watch_ends(cache):
    with Canary([Pool("p", cache, paged())], min_batch=2, steps=2) as canary:
        step(canary, cache, 1, 2)
        step(canary, cache, 3, also=lambda: cache[20].add_(1))
        step(canary, cache, 4, 5)
        step(canary, cache, 6, 7, also=lambda: cache[21].add_(1))
    assert found(canary, "step", "where", "unwatched_before", "slot") == [(2, "between", 1, 20)]
    (rank,) = canary.report()["ranks"]
    assert (rank["steps"], rank["skipped"], rank["batch_sizes"]) == (2, 1, {"2": 2})


def test_a_wiped_buffer_fills_the_evidence_and_ends_the_watch(device):
    cache = torch.ones(40, 2048, device=device)
    with Canary([Pool("p", cache, None)]) as canary:
        canary.replay(cache.zero_, None)
        canary.replay(lambda: cache.fill_(2), None)
    report = canary.report()
    assert (report["verdict"], report["ranks"][0]["evidence_full"]) == ("aliasing", True)
    assert {one["step"] for one in report["findings"]} == {0}


def test_eager_run_restores_unwatched_pools_tensors_and_the_generator(cache):
    state, counter = torch.zeros_like(cache), torch.zeros(1, device=cache.device)

    def forward():
        counter.add_(1)
        state[3] += 2
        cache[3] = state[3] * counter + torch.rand(8, device=cache.device)

    pools = [Pool("p", cache, paged()), Pool("state", state, paged(), layers=[])]
    with Canary(pools, eager_every=1) as canary:
        for _ in range(2):
            canary.replay(forward, batch(cache.device, 3), eager=forward, keep=[counter])
    assert (canary.report()["verdict"], counter.item(), state[3, 0].item()) == ("clean", 2, 4)


def test_the_eager_run_does_not_change_a_returned_object(cache):
    result = SimpleNamespace(logits=torch.zeros(2, device=cache.device))

    def forward(value):
        cache[3] = 1
        result.logits.fill_(value)
        return result

    with Canary([Pool("p", cache, paged())], eager_every=1) as canary:
        canary.replay(lambda: forward(1), batch(cache.device, 3), eager=lambda: forward(2))
    assert (canary.report()["ranks"][0]["compared"], result.logits.tolist()) == (1, [1, 1])


@pytest.mark.parametrize(
    ("value", "tolerance", "verdict"),
    [
        (1.001, 0, "wrong_data"),
        (1.001, 0.01, "clean"),
        (1.1, 0.01, "wrong_data"),
        (torch.nan, 0.5, "wrong_data"),
    ],
)
def test_tolerance(cache, value, tolerance, verdict):
    with Canary([Pool("p", cache, paged())], eager_every=1, tolerance=tolerance) as canary:
        canary.replay(lambda: cache[3].fill_(value), batch(cache.device, 3), eager=lambda: cache[3].fill_(1))
    assert canary.report()["verdict"] == verdict


def test_an_eager_run_that_strays_is_not_blamed_on_the_graph(cache):
    with Canary([Pool("p", cache, paged())], eager_every=1) as canary:
        step(canary, cache, 3, eager=lambda: cache[3:5].add_(1))
    assert found(canary, "where", "slot") == [("eager", 4)]


def test_an_eager_run_that_raises_leaves_the_replay_s_state(cache):
    with Canary([Pool("p", cache, paged())], eager_every=1) as canary:
        step(canary, cache, 3, eager=lambda: 1 / 0)
    assert (canary.report()["verdict"], cache[3].tolist()) == ("failed", [1] * 8)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({}, "pool p: its rule failed: KeyError: 'out_cache_loc'"),
        ({"out_cache_loc": [1.5]}, "must be int32 or int64"),
        ({"out_cache_loc": [32]}, "names slot 32, but the last is 31"),
        ({"out_cache_loc": [31]}, "does hand out page 31"),
    ],
)
def test_a_failure_switches_off_and_is_never_clean(cache, capsys, given, cause):
    with Canary([Pool("p", cache, paged(), sentinel_pages=[31])]) as canary:
        step(canary, cache, 1)
        assert canary.replay(lambda: "result", given) == "result"
        canary.report()
        assert cause in capsys.readouterr().err
        step(canary, cache, 2)
    assert canary.report()["verdict"] == "failed"
    assert cache.sum().item() == 16


def test_the_server_s_own_exception_passes(cache):
    canary = Canary([Pool("p", cache, paged())])
    with pytest.raises(ZeroDivisionError):
        canary.replay(lambda: 1 / 0, batch(cache.device, 3))
    assert (canary.report()["verdict"], cache.view(torch.uint8).any().item()) == ("failed", False)


def test_an_exit_during_a_replay_ends_the_watch_and_is_no_failure(cache):
    canary = Canary([Pool("p", cache, paged())])
    step(canary, cache, 1)
    with pytest.raises(SystemExit):
        canary.replay(sys.exit, batch(cache.device, 3))
    report = canary.report()
    assert (report["verdict"], report["ranks"][0]["steps"], report["ranks"][0]["finished"]) == (
        "clean",
        1,
        True,
    )
    assert not cache[3].view(torch.uint8).any()


def test_a_log_that_breaks_off_is_marked(cache, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    (earlier := tmp_path / "a.broken.jsonl").write_text("kept")
    with Canary([Pool("p", cache, paged())], log=tmp_path / "a.jsonl") as canary:
        step(canary, cache, 1)
        canary.report()
        with monkeypatch.context() as patch:
            patch.setattr("os.open", full_disk)
            step(canary, cache, 2, also=lambda: cache[9].add_(1))
            assert canary.report()["verdict"] != "clean"
    (broken,) = set(tmp_path.iterdir()) - {earlier}
    assert (broken.name, earlier.read_text()) == ("a.broken.broken.jsonl", "kept")
    assert json.loads(broken.read_text().split("\n")[0])["schema"] == 1


def test_inference_mode_and_no_step(device):
    with torch.inference_mode():
        cache = torch.zeros(8, 4, device=device)
        canary = Canary([Pool("p", cache, paged(), sentinel_pages=[7])])
        assert canary.report()["verdict"] == "nothing_watched"
        step(canary, cache, 1)
    canary.close()
    assert canary.report()["verdict"] == "clean"


BF16 = torch.zeros(10, 64 * 128, dtype=torch.bfloat16)
FP8 = [Range("float8_e4m3fn", 128), Range("float32", 1)]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Canary([Pool("p", BF16, None, page_slots=64, ranges=FP8)]), "do not fit a buffer"),
        (lambda: Canary([Pool("p", BF16.t(), None)]), "not contiguous"),
        (lambda: Canary([Pool("p", [BF16, BF16[1:]], None)]), "layer 1 differs"),
        (lambda: Canary([Pool("p", BF16, None, layers=[1])]), "no layer 1"),
        (lambda: Canary([Pool("p", BF16, None, layers=[])]), "nothing to watch"),
        (lambda: Canary([Pool("p", BF16, None, ranges=[Range("fp8", 1)])]), "not a PyTorch dtype"),
        (lambda: Canary([Pool("p", BF16, None, ranges=[FP8[0], Range("int8", 4, offset=0)])]), "overlap"),
        (lambda: Canary([Pool("p", BF16, None)], snapshot_mb=0), "snapshot_mb"),
        (lambda: Canary([Pool("p", BF16, None)], rotate=0), "rotate must be"),
        (lambda: compressed(0), "ratio"),
    ],
)
def test_arguments_that_cannot_work(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
