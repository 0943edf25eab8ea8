import json

import pytest
import typer

from nsyspipe.cli import units
from tests.samples import TRACES


@pytest.mark.parametrize(
    ("parser", "typed", "value"),
    [
        *((units.ms, typed, 95) for typed in ("95", "95ms", " 95 MS ", "0.095s", "95000us", "9.5e1", 95.0)),
        *((units.seconds, typed, 0.5) for typed in (".5", "0.5s", "500ms")),
        *((units.count, typed, 131072) for typed in ("128k", "128K", "131072", "131_072", "0.125m", 131072)),
        *((units.gigabytes_per_second, typed, 3350) for typed in ("3350", "3350 GB/s", "3.35TB/s")),
        (units.counts, "1, 128,8k", [1, 128, 8192]),
    ],
)
def test_numbers_as_people_type_them(parser, typed, value):
    assert parser(typed) == pytest.approx(value)


@pytest.mark.parametrize("parser", [units.ms, units.seconds, units.count, units.counts])
@pytest.mark.parametrize(
    "typed", ["", "k", "ms", "0", "-1", "nan", "inf", "1e999", "95 tok/s", "1.2.3", "1,"]
)
def test_anything_else_is_refused(parser, typed):
    with pytest.raises(typer.BadParameter):
        parser(typed)


@pytest.mark.parametrize(
    ("parser", "typed"), [(units.count, "1.5"), (units.count, "1,128"), (units.ms, "9,5")]
)
def test_nothing_is_rounded_or_guessed(parser, typed):
    with pytest.raises(typer.BadParameter):
        parser(typed)


def test_the_commands_take_units(cli):
    model = [TRACES / "models" / "glm-5-nvfp4", "--bandwidth", "1.6TB/s", "--context", "128k", "--json"]
    floor = json.loads(cli("floor", *model).stdout)
    assert (floor["context"], floor["bytes_per_second"]) == (131072, 1.6e12)
    trace = TRACES / "graph_level.sqlite.xz"
    result = json.loads(cli("attribute", trace, "--step-ms", "95ms", "--model", *model).stdout)
    assert (result["measured_ms"], result["floor"]["context"]) == (95, 131072)
    refused = cli("attribute", trace, "--step-ms", "0")
    assert (refused.returncode, "--step-ms" in refused.stderr) == (2, True)
