import gzip
import lzma
import stat

import pytest

import nsyspipe
from nsyspipe.errors import NsyspipeError
from nsyspipe.support.nsys import export as export_report
from nsyspipe.trace.manifest import Manifest, read_manifest
from nsyspipe.trace.nodes import node_folder
from nsyspipe.trace.scrub import scrub
from nsyspipe.trace.scrub_manifest import scrubbed_manifest
from nsyspipe.trace.sweep import sweep_points
from tests.trace.conftest import SECRET
from tests.trace.files import (
    KERNELS,
    RUNTIME,
    SAMPLES,
    assert_same,
    edit,
    event,
    export,
    kineto,
    manifest,
    notices,
    one_rank_of_two,
    query,
    read,
    sample,
    save,
)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    "name",
    ["tp8_graph.sqlite.xz", "graph_level.sqlite.xz", "eager_ranges.sqlite.xz", "torch_graph.trace.json.gz"],
)
def test_the_copy_reads_as_the_original(tmp_path, name):
    scrub([SAMPLES / name], tmp_path / "copy")
    assert_same(read(tmp_path / "copy"), read(SAMPLES / name))
    assert mode(tmp_path / "copy") == 0o600


@pytest.mark.parametrize(("suffix", "library"), [("gz", gzip), ("xz", lzma)])
def test_the_name_chooses_the_compression(tmp_path, suffix, library):
    scrub([sample(tmp_path / "a.sqlite")], tmp_path / f"b.{suffix}")
    assert library.decompress((tmp_path / f"b.{suffix}").read_bytes()).startswith(b"SQLite")
    assert mode(tmp_path / f"b.{suffix}") == 0o600


def test_no_secret_of_a_real_report_survives(tmp_path, nsys, report):
    """Without a GPU the report has no kernels, so its export is given one, in the process that was traced."""
    raw = tmp_path / "raw.sqlite"
    export_report(report, raw, nsys)
    edit(
        raw,
        f"""insert into StringIds values (999999, 'gemm');
            create table {KERNELS} as
            select start, end, 999999 as demangledName, globalTid >> 24 << 24 as globalPid
            from NVTX_EVENTS where eventType = 59""",
    )
    ((host,),) = query(raw, "select value from TARGET_INFO_SYSTEM_ENV where name = 'Hostname'")
    assert raw.read_bytes().count(SECRET.encode()) >= 5
    scrub([raw], tmp_path / "copy")
    assert SECRET.encode() not in (tmp_path / "copy").read_bytes()
    assert query(tmp_path / "copy", "select value from StringIds order by 1") == [("gemm",), ("step",)]
    assert not query(tmp_path / "copy", f"select 1 from META_DATA_EXPORT where value = '{host}'")
    assert_same(read(tmp_path / "copy"), read(raw))


def test_columns_and_tables_that_a_later_nsys_adds_are_left_behind(tmp_path):
    script = f"""
        create table CUPTI_ACTIVITY_KIND_NEW as select '{SECRET}';
        alter table {KERNELS} add column note default '{SECRET}'; update {KERNELS} set note = note;
        update NVTX_EVENTS set jsonText = '{SECRET}';
        update TARGET_INFO_GPU set uuid = '{SECRET}';
        update PROCESSES set name = '{SECRET}';
        insert into META_DATA_EXPORT values ('EXPORT_USER', '{SECRET}');
        insert into StringIds values (90001, '{SECRET}');
        insert into NVTX_EVENTS (start, end, eventType, textId, globalTid) values (1, 2, 59, 90001, 77 << 24);
    """
    scrub([sample(tmp_path / "a.sqlite", script=script)], tmp_path / "copy")
    assert SECRET.encode() not in (tmp_path / "copy").read_bytes()
    assert_same(read(tmp_path / "copy"), read(tmp_path / "a.sqlite"))


@pytest.mark.parametrize(
    "script", [f"drop table {RUNTIME}", f"alter table {RUNTIME} drop column nameId", "drop table NVTX_EVENTS"]
)
def test_a_trimmed_export_can_be_scrubbed(tmp_path, script):
    scrub([sample(tmp_path / "a.sqlite", script=script)], tmp_path / "copy")
    assert_same(read(tmp_path / "copy"), read(tmp_path / "a.sqlite"))


def test_a_process_on_two_gpus_stays_two_ranks(tmp_path):
    scrub([export(tmp_path / "a", [(0, 5, "a", 1, 100, 1), (0, 9, "b", 2, 100, 0)])], tmp_path / "copy")
    assert_same(read(tmp_path / "copy"), read(tmp_path / "a"))


def test_a_captures_rank_numbers_go_into_the_copy(tmp_path, cli):
    capture = tmp_path / "capture"
    capture.mkdir()
    sample(capture / "trace.sqlite")
    manifest(capture, ["trace.sqlite"], [2290, 2289, 7], server="sglang", measured_ms=95.5)
    done = cli("scrub", capture, "-o", tmp_path / "copy.sqlite")
    assert done.returncode == 0 and "--step-ms 95.5" in done.stdout
    copy = read(tmp_path / "copy.sqlite")
    assert_same(copy, read(capture))
    assert ([rank.pid for rank in copy.ranks], notices(copy)) == ([2290, 2289], ["missing_ranks"])


def test_pytorch_ranks_become_a_folder_without_paths_or_hosts(tmp_path):
    (tmp_path / "in").mkdir()
    for rank in (0, 1, 2):
        document = kineto(rank, world=3, host_name=f"{SECRET}{rank // 2}", traceName=SECRET, username=SECRET)
        document["traceEvents"] += [
            event("python_function", f"/home/{SECRET}/a.py", 1e9, 1),
            event("user_annotation", "step", 1e9, 1, prompt=SECRET) | {"note": SECRET},
            event("cuda_driver", "cuLaunchKernel", 1e9, 1, kernel_file=SECRET),
        ]
        save(tmp_path / "in" / f"{SECRET}_{rank}.json", document)
    scrub([tmp_path / "in"], tmp_path / "out")
    assert_same(read(tmp_path / "out"), read(tmp_path / "in"))
    assert mode(tmp_path / "out") == 0o700
    for path in (tmp_path / "out").iterdir():
        assert SECRET not in path.name + gzip.decompress(path.read_bytes()).decode() and mode(path) == 0o600


def test_nothing_is_overwritten_or_left_behind_on_a_refusal(tmp_path):
    first, second = one_rank_of_two(tmp_path / "a.sqlite", 2289), one_rank_of_two(tmp_path / "b.sqlite", 2290)
    (tmp_path / "link").symlink_to(first)
    (tmp_path / "notes").write_text("kept")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for paths, target, cause in [
        ([first], first, "never changed"),
        ([tmp_path / "link"], first, "never changed"),
        ([tmp_path], second, "never changed"),
        ([first], tmp_path / "absent" / "copy", "cannot write"),
        ([first, second], tmp_path / "notes", "--force"),
        ([tmp_path / "notes"], tmp_path / "copy", "not a trace"),
    ]:
        with pytest.raises(NsyspipeError, match=cause):
            scrub(paths, target)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_text_in_a_pytorch_events_ids_is_left_behind(tmp_path):
    events = []
    for rank, label in enumerate([f"[TP01-{SECRET}]", f"[{SECRET}]"]):
        for each in kineto(device=rank, pid=200 + rank)["traceEvents"]:
            texts = {"pid": f"{label} {SECRET} {each['pid']}", "tid": f"thread {SECRET} {each['tid']}"}
            events.append(each | texts | {"args": each["args"] | {"stream": SECRET, "grid": SECRET}})
        events.append(event("user_annotation", "step", SECRET, 1, texts["pid"], SECRET))
    scrub([save(tmp_path / "a.json", kineto() | {"traceEvents": events})], tmp_path / "b.json")
    assert SECRET not in (tmp_path / "b.json").read_text()
    copy, original = (read(tmp_path / name).ranks for name in ("b.json", "a.json"))
    assert [(rank.number, rank.pid) for rank in copy] == [(0, 201), (1, 200)]
    assert all(a.ops.equals(b.ops) and a.calls.equals(b.calls) for a, b in zip(copy, original, strict=True))


def figures(path):
    return nsyspipe.attribute(path).to_dict() | {"traces": None}


@pytest.mark.parametrize("target", ["shared", "shared.v2/", "existing.d"])
def test_a_capture_stays_a_capture(tmp_path, cli, target):
    capture = SAMPLES / "servers/sglang_sampled_stall"
    (tmp_path / "existing.d").mkdir()
    assert cli("scrub", capture, "-o", target, cwd=tmp_path).returncode == 0
    modes = {path.name: mode(path) for path in (tmp_path / target).iterdir()}
    assert modes == dict.fromkeys(["manifest.json", "host-samples.json", "trace.sqlite"], 0o600)
    copy = figures(tmp_path / target)
    assert copy == figures(capture) and copy["measured_ms"] and copy["floor"] and copy["host_functions"]
    assert cli("scrub", capture, "-o", target, "--force", cwd=tmp_path).returncode == 2


@pytest.mark.parametrize(
    ("model", "shown"),
    [
        ("Qwen/Qwen3-4B", "Qwen/Qwen3-4B"),
        (f"/home/{SECRET}/.cache/huggingface/hub/models--Qwen--Qwen3-4B/snapshots/1cfa9a7", "Qwen/Qwen3-4B"),
        (f"/data/{SECRET}/qwen/", "qwen"),
        (f"~{SECRET}/qwen", "qwen"),
        (f"users/{SECRET}/qwen", "qwen"),
        (f"/home/{SECRET}", "~"),
        (f"s3://me:{SECRET}@{SECRET}/qwen?signature=a/{SECRET}", "qwen"),
    ],
)
def test_a_manifest_loses_its_keys_and_folders(tmp_path, model, shown):
    (capture := tmp_path / "capture").mkdir()
    sample(capture / f"{SECRET}.sqlite")
    (capture / "server.log").write_text(SECRET)
    fix = f"echo max | sudo tee /sys/fs/cgroup/user.slice/{SECRET}.scope/cpu.max /home/{SECRET}/x"
    manifest(
        capture,
        [f"{SECRET}.sqlite"],
        ranks=[{"rank": 0, "pid": 2289, "title": f"python --api-key {SECRET}"}],
        model=model,
        model_config={"_name_or_path": model, "text_config": {"hf_token": SECRET, "bos_token_id": 1}},
        flags={"model_path": model, "api_key": SECRET, "tp_size": 2, "SGLANG_KEY": SECRET},
        audit={"checks": [{"check": "cgroup_quota", "fix": fix}]},
        environment={"HF_TOKEN": SECRET},
    )
    scrub([capture], tmp_path / "copy")
    for path in (tmp_path / "copy").iterdir():
        assert SECRET.encode() not in path.name.encode() + path.read_bytes()
    copy = read_manifest(tmp_path / "copy")
    assert (copy.model, copy.flags) == (shown, {"model_path": shown, "tp_size": 2})
    assert copy.model_config["text_config"] == {"bos_token_id": 1}


@pytest.mark.parametrize(
    ("config", "left"),
    [
        ({"draft": f'{{"model": "/data/{SECRET}/eagle"}}'}, {"draft": '{"model": "eagle"}'}),
        ({"note": f"from /root/{SECRET}/a,~{SECRET}/b"}, {"note": "from a,b"}),
        ({"note": f"see https://me:{SECRET}@{SECRET}/c?sig={SECRET} too"}, {"note": "see c too"}),
        ({f"/mnt/{SECRET}/adapter": 1}, {"adapter": 1}),
        ({"apiKey": SECRET, "hf-token": SECRET, "api_keys": [SECRET], "Authorization": SECRET}, {}),
        ({"credentials": {"user": SECRET}, "env": {"A": SECRET}}, {}),
        ({"num_experts_per_token": 8, "max_tokens": "8k", "ignore": ["re:.*gate$"]}, None),
        ({"fix": "sed -i '/^NCCL_PROTO=/d' ~/.nccl.conf /etc/nccl.conf; tee /sys/kernel/mm/x"}, None),
    ],
)
def test_keys_and_folders_are_found_wherever_a_config_has_them(config, left):
    copy = scrubbed_manifest(Manifest(model_config=config), [])
    assert copy.model_config == (config if left is None else left)


def test_a_sweep_stays_a_sweep(tmp_path):
    for batch in (1, 8):
        (point := tmp_path / "sweep" / f"{SECRET}{batch}").mkdir(parents=True)
        sample(point / "trace.sqlite")
        manifest(point, ["trace.sqlite"], batch=batch, measured_ms=50.0 + batch)
    scrub([tmp_path / "sweep"], tmp_path / "copy")
    points = [(path.name, each.measured_ms) for path, each in sweep_points([tmp_path / "copy"])]
    assert points == [("batch-1", 51), ("batch-8", 58)]
    assert_same(read(tmp_path / "copy/batch-8"), read(point))


@pytest.mark.parametrize(
    "pids", [[(101, 102), (201, 202)], [(101, 102), (101, 102)], [(101, 102), (102, 101)]]
)
def test_all_nodes_go_into_one_folder_even_if_their_pids_repeat(tmp_path, pids):
    for node, own in enumerate(pids):
        (folder := node_folder(tmp_path / "capture", node)).mkdir()
        export(folder / "trace.sqlite", [(0, 5 + 2 * node + gpu, "gemm", 1, own[gpu], gpu) for gpu in (0, 1)])
        manifest(folder, ["trace.sqlite"], own, nodes=2, node=node, server="sglang", measured_ms=3.5)
    scrub([tmp_path / "capture"], tmp_path / "copy")
    assert_same(copy := read(tmp_path / "copy"), read(tmp_path / "capture"))
    assert [rank.number for rank in copy.ranks] == [0, 1, 2, 3] and "missing_ranks" not in notices(copy)
    assert read_manifest(tmp_path / "copy").measured_ms == 3.5
