from itertools import pairwise

import pytest

import nsyspipe
from nsyspipe.report.waterfall import waterfall
from tests.samples import TRACES


@pytest.mark.parametrize("name", ["graph", "graph_level", "tp2_straggler"])
@pytest.mark.parametrize("step_ms", [None, 1.0, 95.0])
@pytest.mark.parametrize("model", [None, TRACES / "models" / "glm-5-nvfp4"])
def test_the_bars_lead_from_the_step_to_the_floor(name, step_ms, model):
    result = nsyspipe.attribute(TRACES / f"{name}.sqlite.xz", step_ms=step_ms, model=model)
    bars, result = waterfall(result.document), result.to_dict()
    assert bars[0].to_ms == (step_ms or result["step_ms"])
    assert bars[-1].to_ms == pytest.approx(result["floor"]["floor_ms"] if model else 0, abs=0.002)
    for last, bar in pairwise(bars):
        assert (bar.to_ms if bar.is_level else bar.from_ms) == pytest.approx(last.to_ms, abs=0.002)
    by_label = {bar.label: bar for bar in bars}
    assert len(by_label) == len(bars)
    assert by_label["traced step"].to_ms == pytest.approx(result["step_ms"])
    assert not {f"{line} over its floor" for line in result["ledger"]} & set(by_label)
