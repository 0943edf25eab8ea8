"""Roles and floors on real captures, and on a simulated GLM-5 in each order of the servers' source."""

import json
import pickle
import shutil
from collections import Counter

import pytest

import nsyspipe
from nsyspipe.analysis.operators.align import Aligner
from tests import simulated_glm5
from tests.builder import TO_HOST, US, Op, Server
from tests.samples import TRACES, ids

GLM5 = TRACES / "models" / "glm-5-nvfp4"
CAPTURES = sorted(path.parent for path in (TRACES / "servers").glob("*/manifest.json"))
SGLANG, VLLM = "sglang::schedul", "VLLM::Worker_TP"


def by_role(result):
    return {each.role: each for each in result.document.operators}


@pytest.mark.slow
@pytest.mark.parametrize("capture", CAPTURES, ids=lambda path: path.name)
def test_real_captures_have_roles_and_none_beats_its_floor(capture):
    result = nsyspipe.attribute(capture, phase="prefill" if capture.name == "vllm_saturated" else "decode")
    document, operators = result.document, by_role(result)
    assert sum(each.ms for each in document.operators) == pytest.approx(document.busy_ms, rel=1e-3)
    unassigned_ms = operators["unassigned"].ms if "unassigned" in operators else 0
    assert unassigned_ms < 0.05 * (document.busy_ms - document.collectives_ms)
    assert all(each.floor_ms < each.ms for each in document.operators)
    assert operators["o_proj"].calls == pytest.approx(document.floor.layers / document.floor.pp)


def test_the_figures_of_a_dense_model():
    operators = by_role(nsyspipe.attribute(TRACES / "servers/vllm_dense"))
    weights = 36 * 2560 * (32 + 8 + 8) * 128
    qkv = operators["qkv_proj"]
    assert (qkv.calls, qkv.bytes, qkv.flops, qkv.bound) == (36, 2 * weights, 2 * weights, "memory")
    assert qkv.floor_ms == pytest.approx(0.235, abs=0.001)
    assert operators["down_proj"].kernels == 72  # with its split-K reduction


def test_a_shared_expert_on_a_second_stream_is_told_from_the_router():
    result = nsyspipe.attribute(TRACES / "servers/sglang_mla")
    ops = result.operations()
    side = ops.filter(ops["stream"] != ops["stream"].mode()[0]).filter(category="gemm")
    assert Counter(side["role"]) == {"shared_experts.gate_up_proj": 8, "shared_experts.down_proj": 8}
    assert by_role(result)["router"].kernels == 16
    assert result.document.layer[0].role == "norm"


def test_mamba_layers():
    operators = by_role(nsyspipe.attribute(TRACES / "layouts/vllm_mamba"))
    of_mamba = ("in_proj", "x_proj", "dt_proj", "linear_attention", "out_proj")
    assert [operators[role].calls for role in (*of_mamba, "attention")] == [6, 6, 6, 6, 6, 2]
    assert operators["x_proj"].bytes == 6 * (128 + 2 * 16) * 4096 * 2
    assert all(each.floor_ms < each.ms for each in operators.values())
    assert operators["unassigned"].ms < 0.02 * sum(each.ms for each in operators.values())


def test_drafts_are_apart_from_the_verify_pass():
    operators = by_role(nsyspipe.attribute(TRACES / "servers/sglang_eagle"))
    assert (operators["qkv_proj"].calls, operators["lm_head"].kernels) == (28, 1)
    assert operators["draft"].ms == pytest.approx(0.39, abs=0.03)


def glm5(tmp_path, step, title=SGLANG, **options):
    """`step` has each kernel with its ns."""
    server = Server(title=title, jitter=0.005)
    for _ in range(4):
        server.graph([Op(kernel.name, ns) for kernel, ns in step])
        server.launch([Op(TO_HOST, US)])
        server.sync()
    path = server.write(tmp_path / f"{len(list(tmp_path.iterdir()))}.sqlite")
    # On a GPU this fast no kernel is too short for its matrix, so only the order tells.
    return nsyspipe.attribute(path, **{"model": GLM5, "gpu": "B200", "tp": 8, "batch": 1} | options)


def mistakes(result, step):
    """The kernels of each planted role that got a wrong one, and those that got none."""
    found = result.operations().filter(in_graph=True)["role"]
    pairs = [
        (kernel.role, role) for (kernel, _), role in zip(step, found, strict=True) if role != kernel.role
    ]
    return {own for own, role in pairs if role != "unassigned"}, {
        own for own, role in pairs if role == "unassigned"
    }


@pytest.mark.parametrize(
    ("title", "attention", "moe"),
    [
        (SGLANG, *simulated_glm5.ORDER),
        (SGLANG, "norms q_b wk_weights store wq_b score absorb", "shared router experts"),  # 1.0.1, no graph
        (SGLANG, "norms wk_weights store q_b absorb", "router shared experts"),  # a short context
        (SGLANG, "norms q_b weights wq_b wk store score absorb", "shared router experts"),  # 0.5.10
        (SGLANG, "norms q_b wq_b wk store weights score absorb", "router experts"),  # a fused shared expert
        (VLLM, "wk_weights norms wq_b store q_b store score absorb", "router experts shared"),  # 0.26
        (VLLM, "wk_weights norms q_b absorb wq_b score", "router experts shared"),  # 0.36
    ],
)
def test_glm5_in_each_order(tmp_path, title, attention, moe):
    step = simulated_glm5.planted((attention, moe))
    result = glm5(tmp_path, step, title)
    assert mistakes(result, step) == (set(), set())
    operators = by_role(result)
    assert operators["q_b_proj"].bytes == 78 * 2048 * 2048 * 2
    assert operators["indexer.wk_weights_proj"].bytes == 78 * 160 * 6144 * 2
    experts = 8 if "shared" in moe else 9
    assert operators["experts"].bytes == pytest.approx(75 * experts * 3 * 256 * 6144 * 4.5 / 8)
    assert operators["all_reduce"].floor_ms == pytest.approx(156 * 12288 / 900e6)


def test_without_the_server_only_durations_tell_the_indexers_projections_apart(tmp_path):
    step = simulated_glm5.planted(("norms q_b wq_b wk_weights store score absorb", "router experts shared"))
    wrong, missed = mistakes(glm5(tmp_path, step, title=None), step)
    assert (wrong, missed) == (set(), {"q_b_proj", "indexer.wq_b", "indexer.wk_weights_proj"})
    assert mistakes(glm5(tmp_path, step, title=None, gpu="RTX PRO 6000"), step) == (set(), set())


@pytest.mark.slow
@pytest.mark.parametrize("role", ["o_proj", "q_b_proj", "router", "shared_experts.down_proj", "lm_head"])
@pytest.mark.parametrize("fault", ["extra", "lost"])
def test_a_product_too_many_or_too_few_gives_no_wrong_role(tmp_path, role, fault):
    step = []
    for kernel, ns in simulated_glm5.planted():
        if kernel.line == "unexplained":
            continue  # it would be taken for the lost product
        is_hit = kernel.role == role and kernel.line.startswith("gemm")
        step += [(kernel, ns)] * (1 if not is_hit else 2 if fault == "extra" else 0)
    wrong, missed = mistakes(glm5(tmp_path, step), step)
    assert wrong == set()
    assert not missed & {"experts", "all_reduce", "gate_up_proj"}


def test_unknown_products_get_their_roles_by_elimination(tmp_path):
    step = [
        (kernel._replace(name="xyzzy") if kernel.line == "gemm_fp4" else kernel, ns)
        for kernel, ns in simulated_glm5.planted()
    ]
    wrong, missed = mistakes(glm5(tmp_path, step), step)
    assert wrong == set()
    assert not missed & {"gate_up_proj", "down_proj"}  # a shared expert's might also be the routed ones'


def test_a_top_k_that_is_named_like_a_samplers_is_the_indexers_by_its_place(tmp_path):
    step = [
        (kernel._replace(name="my_topk_kernel") if kernel.name == "topk_main_kernel" else kernel, ns)
        for kernel, ns in simulated_glm5.planted()
    ]
    assert mistakes(glm5(tmp_path, step), step) == (set(), set())


def test_another_models_config_gives_no_roles_but_says_so(tmp_path):
    config = tmp_path / "other.json"
    config.write_text(json.dumps(json.loads((GLM5 / "config.json").read_text()) | {"num_hidden_layers": 61}))
    result = glm5(tmp_path, simulated_glm5.planted(), model=config)
    assert set(by_role(result)) == {"all_reduce", "sampling", "unassigned"}
    assert "floor_mismatch" in ids(result.to_dict()["warnings"])


def test_kernels_that_fit_no_pass_are_a_warning(tmp_path):
    folder = shutil.copytree(TRACES / "servers/vllm_dense", tmp_path / "capture")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["model_config"] = json.loads((GLM5 / "config.json").read_text())
    manifest["model_config"] |= {"num_hidden_layers": 36, "first_k_dense_replace": 0}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    result = nsyspipe.attribute(folder)
    assert "few_roles" in ids(result.to_dict()["warnings"])
    assert not [each.role for each in result.document.operators if each.floor_ms]


@pytest.mark.parametrize(
    ("title", "setting"), [(SGLANG, "--moe-runner-backend marlin"), (VLLM, "--moe-backend flashinfer_b12x")]
)
def test_below_floor_names_the_operator_and_its_setting(tmp_path, title, setting):
    result = glm5(tmp_path, simulated_glm5.planted(), title, gpu="RTX PRO 6000", context=1024)
    first, *others = [each for each in result.document.findings if each.id == "below_floor"]
    assert first.text.startswith("experts ")
    assert setting in first.advice
    assert 7 < first.ms < by_role(result)["experts"].ms - by_role(result)["experts"].floor_ms
    assert sum(each.ms for each in others) < 10  # the cast of the KV pool is `bulk_copy`'s


def test_floor_benchmark_and_trace_stand_in_one_row(tmp_path):
    saved = GLM5 / "bench-h100-tp8.json"
    operators = by_role(glm5(tmp_path, simulated_glm5.planted(), bench=saved))
    assert operators["experts"].bench_ms == pytest.approx(75 * (11.590 + 7.311) / 1000, rel=1e-3)
    assert operators["all_reduce"].bench_ms is None  # it was not timed
    assert by_role(glm5(tmp_path, simulated_glm5.planted(), bench=saved, tp=4))["experts"].bench_ms is None


def test_a_benchmark_of_another_size_of_the_same_family_is_not_compared(tmp_path):
    saved = tmp_path / "bench.json"
    saved.write_text(
        json.dumps(json.loads((GLM5 / "bench-h100-tp8.json").read_text()) | {"parameters": 10**9})
    )
    result = glm5(tmp_path, simulated_glm5.planted(), bench=saved)
    assert not any(each.bench_ms for each in result.document.operators)
    assert any("benchmark" in each.text for each in result.document.warnings if each.id == "floor_mismatch")


def test_diff_follows_an_operator_whose_kernel_is_replaced():
    diff = nsyspipe.diff(TRACES / "servers/vllm_dense", TRACES / "servers/vllm_fp8")
    first = diff["operators"][0]
    assert (first["name"], first["significant"]) == ("gate_up_proj", True)
    assert first["change_ms"] < -0.2
    assert first["before_kernel"] != first["after_kernel"]
    assert first["before_floor_ms"] == pytest.approx(2 * first["after_floor_ms"])


def test_an_aligner_that_has_worked_can_go_to_a_cluster():
    result = nsyspipe.attribute(TRACES / "servers/sglang_mla")
    assert isinstance(
        pickle.loads(pickle.dumps(result.window._setting)).program.aligners[True, True], Aligner
    )
