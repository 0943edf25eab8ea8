"""The pages, in a real browser."""

import json

import polars as pl
import pytest

import nsyspipe
from nsyspipe.analysis.findings import detectors
from nsyspipe.api.diff import diff_runs
from nsyspipe.report import explorer, marks
from nsyspipe.report.html import MAX_KERNELS, attribution_page, diff_page
from tests.builder import MS, US, Model, Op, Server, step
from tests.samples import TRACES
from tests.simulated_glm5 import simulate

pytestmark = pytest.mark.slow

MODEL = TRACES / "models" / "glm-5-nvfp4"
HOSTILE = '</script><img src="x" onerror="window.hacked=1"><!-- {{ 7 * 7 }} \x1b[31m'


def page_of(result):
    return attribution_page(result.document, result.window)


def in_view(page, chart, expression):
    return page.evaluate(f"(view => {expression})(document.getElementById('{chart}').view)")


def column(page, number):
    return page.locator(f"#kernels tbody tr:visible td:nth-child({number})").all_inner_texts()


def point_at(page, row):
    """Put the mouse on one of the timeline's rows."""
    x, y = in_view(
        page,
        "timeline",
        f"[view.origin()[0] + view.scale('x')({(row['start'] + row['end']) / 2}), "
        f"view.origin()[1] + view.scale('y')({json.dumps(row['lane'])}) + 8]",
    )
    page.locator("#timeline canvas").hover(position={"x": x, "y": y})
    return page.inner_text("#vg-tooltip-element.visible")


def click(page, selector):
    page.click(selector)
    page.evaluate("document.body.busy")


def drawn(page):
    return in_view(page, "timeline", "view.data('rows')")


def span_ms(page):
    start_ms, end_ms = in_view(page, "timeline", "view.scale('x').domain()")
    return end_ms - start_ms


def marked_table(page):
    rows = (row.split("\t") for row in page.locator("#marked > table tbody tr").all_inner_texts())
    return {name.strip(): [float(figure) for figure in figures] for *figures, name in rows}


def zoom_in(page, chart, until_ms):
    width = "view.scale('x').domain()[1] - view.scale('x').domain()[0]"
    for _ in range(30):
        if in_view(page, chart, width) < until_ms:
            page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
            return
        page.mouse.wheel(0, -1000)
    raise AssertionError("the wheel does not zoom")


def test_the_users_case_has_every_part(open_page, cli, tmp_path):
    trace, html = simulate()[0].write(tmp_path / "glm5.sqlite"), tmp_path / "report.html"
    floor = ["--model", MODEL, "--gpu", "RTX PRO 6000", "--bench", MODEL / "bench-h100-tp8.json"]
    result = json.loads(cli("attribute", trace, "--step-ms", 97, *floor, "--html", html, "--json").stdout)
    page = open_page(html.read_text(encoding="utf-8"))
    assert "97.0 ms" in page.inner_text("h1")
    assert result["verdict"] in page.inner_text("header")
    names = page.locator(".finding p:first-child b").all_inner_texts()
    assert names == [finding["id"] for finding in result["findings"]]
    bars = in_view(page, "waterfall", "view.data('rows')")
    assert (bars[0]["label"], bars[0]["to"]) == ("measured step", 97)
    assert (bars[-1]["label"], bars[-1]["to"]) == ("floor", pytest.approx(result["floor"]["floor_ms"]))
    assert page.locator("#waterfall .mark-rect path").count() == len(bars)
    assert {"floor", "benchmark", "trace", "the host was in"} <= set(page.locator("th").all_inner_texts())
    assert "rank 7" in page.text_content("#ranks")
    assert in_view(page, "timeline", "view.scale('y').domain().length") == 2 * 8
    assert span_ms(page) == pytest.approx(95, rel=0.01)  # the step ends with the host's gap
    click(page, ".finding")
    assert list(marked_table(page).values()) == [pytest.approx([39, 78, 39], rel=0.01)]
    click(page, "#show-layer")
    assert span_ms(page) == pytest.approx(89 / 78, rel=0.05)
    assert [row["line"] for row in drawn(page) if row["marked"]] == 8 * ["elementwise"]
    place, slow = next(pair for pair in enumerate(result["findings"]) if pair[1]["id"] == "below_floor")
    click(page, f'[data-mark="finding {place}"]')
    assert {row["tip"]["operator"] for row in drawn(page) if row["marked"]} == set(slow["roles"]) != set()
    page.set_viewport_size({"width": 600, "height": 900})
    page.wait_for_function("document.documentElement.scrollWidth <= 600")


def test_the_kernel_table_sorts_and_filters(open_page):
    result = nsyspipe.attribute(TRACES / "graph_kvcast.sqlite.xz")
    page = open_page(page_of(result))
    calls = sorted(round(calls, 1) for calls in result.kernels["calls"])
    for expected in (calls[::-1], calls):
        page.get_by_role("button", name="calls").click()
        assert list(map(float, column(page, 3))) == expected
    page.get_by_role("button", name="line").click()
    assert column(page, 6) == sorted(result.kernels["category"])
    page.fill("#filter", "FLASH")
    assert column(page, 6) == ["attention"] * 2


def test_each_line_and_operator_marks_kernels_that_sum_to_it(open_page):
    result = nsyspipe.attribute(TRACES / "servers" / "sglang_mla")
    page, document = open_page(page_of(result)), result.document
    amounts = {f"line {line}": ms for line, ms in document.ledger.items() if ms >= 0.0005}
    amounts |= {f"operator {each.role}": each.ms for each in document.operators}
    assert len(amounts) > 20
    for key, ms in amounts.items():
        click(page, f'[data-mark="{key}"]')
        assert list(marked_table(page).values())[-1][0] == pytest.approx(ms, abs=0.0011), key
        kind, name = key.split()
        rows = drawn(page)
        assert {row["tip"][kind] for row in rows if row["marked"]} == {name}
        assert min(r["opacity"] for r in rows if r["marked"]) > max(
            r["opacity"] for r in rows if not r["marked"]
        )
    click(page, "#unmark")
    assert not any(row["marked"] for row in drawn(page))
    assert page.locator("#marked").is_hidden()


def test_every_finding_says_what_it_marks():
    assert {detector.id for detector in detectors()} == set(marks.OF_FINDING)


@pytest.mark.parametrize(
    ("capture", "finding", "least_ms", "most_ms"),
    [
        ("sglang_stall", "host_stall", 5, 6),
        ("sglang_pauses", "host_stall", 80, 90),
        ("sglang_graph_miss", "graph_miss", 25, 30),
        ("sglang_graph_miss", "prefill_interference", 25, 32),
    ],
)
def test_a_finding_leads_to_a_step_that_shows_it(open_page, capture, finding, least_ms, most_ms):
    page = open_page(page_of(nsyspipe.attribute(TRACES / "servers" / capture)))
    click(page, f".finding:has(b:text-is('{finding}'))")
    assert least_ms < span_ms(page) < most_ms
    assert ("prefill" in page.inner_text("#step-title")) == ("prefill" in finding)
    assert list(marked_table(page).values())[-1][-1] > span_ms(page) / 2


def test_interfering_prefills_list_their_own_kernels_and_no_means_of_decode(open_page):
    page = open_page(page_of(nsyspipe.attribute(TRACES / "servers" / "sglang_mixed")))
    click(page, ".finding:has(b:text-is('prefill_interference'))")
    names = marked_table(page)
    assert ("_fwd_kernel" in names, "_fwd_grouped_kernel_stage1" in names) == (True, False)
    assert {len(figures) for figures in names.values()} == {1}
    click(page, '[data-mark="line attention"]')
    assert {len(figures) for figures in marked_table(page).values()} == {3}


def test_a_click_on_a_step_shows_it(open_page):
    result = nsyspipe.attribute(TRACES / "graph_prefill.sqlite.xz")
    page, steps = open_page(page_of(result)), result.steps
    assert span_ms(page) == pytest.approx(steps["ms"][result.window.typical])
    for number in (0, steps.filter(kind="prefill")["step"][0], steps.height - 1):
        click(page, f"#steps .mark-rect.role-mark >> nth=-1 >> path >> nth={number}")
        assert span_ms(page) == pytest.approx(steps["ms"][number])
        assert page.inner_text("#step-title").startswith(f"Step {number}: {steps['kind'][number]}")
    assert page.is_disabled("#show-next")
    click(page, "#show-previous")
    assert span_ms(page) == pytest.approx(steps["ms"][-2])
    click(page, "#show-slowest")
    assert span_ms(page) == pytest.approx(result.document.max_ms)


def test_a_gap_and_the_host_lane_say_what_the_host_did(open_page, tmp_path):
    server = Server()
    for _ in range(6):
        step(server, Model())
        server.sync()
        with server.range("outer"):
            server.host(MS)
            with server.range("detokenize"):
                server.host(5 * MS)
    page = open_page(page_of(nsyspipe.attribute(server.write(tmp_path / "t.sqlite"))))
    rows = sorted(drawn(page), key=lambda row: row["start"] - row["end"])
    host = {row["name"]: row["end"] - row["start"] for row in reversed(rows) if row["lane"] == "host"}
    assert (host["detokenize"], host["outer"]) == pytest.approx((5, 1), abs=0.02)
    assert "cudaStreamSynchronize" in host
    assert "detokenize" in point_at(page, next(row for row in rows if row["line"] == "host_gap"))


def test_a_gap_names_the_sampled_python_function(open_page):
    page = open_page(page_of(nsyspipe.attribute(TRACES / "servers" / "sglang_sampled_stall")))
    assert "faults.py:38" in point_at(page, max(drawn(page), key=lambda row: row["room"]))


def test_zoom_reaches_single_kernels_among_eleven_thousand(open_page):
    result = nsyspipe.attribute(TRACES / "hf_glm5.sqlite.xz")
    html = page_of(result)
    assert result.timeline.height > 11_000
    assert len(html) < 4 << 20
    page = open_page(html)
    rows = drawn(page)
    assert 100 < len(rows) < 2000
    point_at(page, rows[200])
    zoom_in(page, "timeline", until_ms=0.25)
    start_ms, end_ms = in_view(page, "timeline", "view.scale('x').domain()")
    expected = result.timeline.filter(pl.col("end_ms") >= start_ms, pl.col("start_ms") <= end_ms)
    assert sum("kernel" in row["tip"] for row in drawn(page)) == expected.height > 0
    page.dblclick("#timeline canvas")
    page.wait_for_function(f"document.getElementById('timeline').view.data('rows').length == {len(rows)}")


def test_a_whole_window_is_bounded(open_page, tmp_path, monkeypatch):
    monkeypatch.setattr(explorer, "MAX_EVENTS", 500)
    server = Server()
    server.launch([Op(f"kernel_{number}", 5 * US, stream=number % 40) for number in range(700)])
    page = open_page(page_of(nsyspipe.attribute(server.write(tmp_path / "window.sqlite"), step_ms=5)))
    text = page.inner_text("main")
    assert "No decode step found" in text
    assert page.locator("#left-out").is_visible()
    assert 0 < max(row["end"] for row in drawn(page)) < 0.8 * span_ms(page)
    assert f"largest {MAX_KERNELS} of 700" in text
    assert page.locator("#kernels tbody tr").count() == MAX_KERNELS
    assert in_view(page, "timeline", "view.scale('y').domain()") == ["host", "GPU"]  # its streams run in turn


def test_kernels_beside_others_get_their_streams_lane(open_page):
    result = nsyspipe.attribute(TRACES / "graph_overlap.sqlite.xz")
    page = open_page(page_of(result))
    click(page, "#show-layer")
    lanes = {row["lane"] for row in drawn(page) if row["line"] == "gemm"}
    assert {"stream" in lane for lane in lanes} == {False, True}


def test_thinning_keeps_the_stalls_and_says_what_it_left_out(open_page, monkeypatch):
    monkeypatch.setattr(explorer, "MAX_STEPS", 12)
    monkeypatch.setattr(explorer, "MAX_EVENTS", 5000)
    result = nsyspipe.attribute(TRACES / "servers" / "sglang_pauses")
    steps = explorer.explorer(result.document, result.window)["steps"]
    pauses = set(result.steps.filter(pl.col("ms") > 50)["step"])
    assert 12 <= len(steps) <= 14
    assert {result.window.typical, *pauses} <= {step["step"] for step in steps if step["drawn"]}
    place, left_out = next((place, step) for place, step in enumerate(steps) if not step["drawn"])
    page = open_page(page_of(result))
    click(page, f"#steps .mark-rect.role-mark >> nth=-1 >> path >> nth={place}")
    assert f"--step {left_out['step']} " in page.inner_text("#left-out")
    assert drawn(page) == []


def test_groups_and_a_chosen_step_are_on_the_page(open_page):
    result = nsyspipe.attribute(TRACES / "servers" / "sglang_graph_miss", by="batch", step=3)
    page, document = open_page(page_of(result)), result.document
    bars = pl.DataFrame(in_view(page, "groups", "view.data('rows')"))
    totals = bars.group_by("of", maintain_order=True).agg(pl.col("ms").sum())["ms"]
    assert totals.to_list() == pytest.approx([group.step_ms for group in document.groups])
    assert f"{document.groups[-1].ledger['host_gap']:.3f}" in page.inner_text("section:has(#groups)")
    assert span_ms(page) == pytest.approx(document.step.ms)
    assert f"{document.step.typical_ms:.2f} ms" in page.inner_text("#step-note")
    page.click("section:has(#groups) summary")
    assert f"{document.groups[-1].operators['qkv_proj']:.3f}" in page.inner_text("section:has(#groups)")


def test_speculation_is_on_the_page(open_page):
    result = nsyspipe.attribute(TRACES / "servers" / "sglang_eagle")
    page = open_page(page_of(result))
    assert f"{result.document.speculation.token_ms:.2f} ms a token" in page.inner_text("main")
    click(page, '[data-mark="operator draft"]')
    assert list(marked_table(page).values())[-1][0] == pytest.approx(
        result.document.speculation.draft_ms, rel=0.1
    )


def hostile_result(path, hostile):
    server = Server()
    for _ in range(8):
        step(server, Model())
        server.launch([Op(HOSTILE, MS), Op("__proto__", US)] * hostile)
        server.sync()
        with server.range(HOSTILE):
            server.host(MS)
    return nsyspipe.attribute(server.write(path))


def test_names_stay_text(open_page, tmp_path):
    before = hostile_result(tmp_path / "before.sqlite", hostile=False)
    after = hostile_result(tmp_path / "<img src=x onerror=hacked=1>.sqlite", hostile=True)
    for html in (diff_page(diff_runs([before], [after], [], {})), page_of(after)):
        assert "\x1b" not in html
        page = open_page(html)
        assert HOSTILE.replace("\x1b", r"\x1b") in page.text_content("#kernels")
        assert "<img src=x" in page.title()
        assert page.locator("img").count() == 0
    rows = drawn(page)
    for line in ("unexplained", "host_gap", "NVTX range"):
        widest = max((row for row in rows if row["line"] == line), key=lambda row: row["room"])
        assert '<img src="x"' in point_at(page, widest)
    click(page, '[data-mark="line unexplained"]')
    assert "__proto__" in marked_table(page)
    assert page.locator("img").count() == 0
    assert page.evaluate("window.hacked") is None


def test_a_failed_gate_still_has_its_page(open_page, cli, tmp_path):
    pair = [TRACES / f"{name}.sqlite.xz" for name in ("graph", "graph_kvcast")]
    assert cli("diff", *pair, "--fail-above", "5%", "--html", tmp_path / "diff.html").returncode == 1
    page = open_page((tmp_path / "diff.html").read_text(encoding="utf-8"))
    assert "direct_copy_kernel_cuda" in page.inner_text("h1")
    assert "FAILED" in page.inner_text("header")
    first = in_view(page, "changes", "view.data('rows')[0]")
    assert (first["line"], first["direction"]) == ("elementwise", "slower")
    assert page.locator("#steps .mark-symbol.role-mark path").count() == 2 * 47
    assert column(page, 6)[0] == "new"


def test_a_diff_without_steps_has_a_page(open_page, tmp_path):
    server = Server()
    server.launch([Op("a", MS)])
    window = server.write(tmp_path / "window.sqlite")
    assert "no decode step was found" in open_page(
        diff_page(diff_runs([window], [window], [], {}))
    ).inner_text("header")
