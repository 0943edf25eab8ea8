import json

import msgspec
import pytest

from nsyspipe.bench import read_bench
from nsyspipe.errors import NsyspipeError
from tests.floor.configs import GLM5

# Saved on an H100. What users have stored must open in every later release.
STORED = GLM5 / "bench-h100-tp8.json"


def test_a_stored_result_opens_whole():
    result = read_bench(STORED)
    assert msgspec.to_builtins(result) == json.loads(STORED.read_text()) | {"parameters": None}
    assert result.step.graph.comm is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"kind": None}, "no benchmark result"),
        ({"schema": 2}, "later nsyspipe"),
        ({"step": {}}, "eager"),
        ({"step": {"eager": {"attention": float("nan")}, "graph": {}}}, "eager.attention"),
        ({"step": {"eager": {"attention": 1}, "graph": {}}}, "mlp"),
        ({"tp": "8"}, r"\.tp"),
        ({"gpu": 3}, r"\.gpu"),
        ({"notes": [1]}, r"\.notes"),
    ],
)
def test_a_damaged_result_is_refused(tmp_path, change, cause):
    (tmp_path / "bench.json").write_text(json.dumps(json.loads(STORED.read_text()) | change))
    with pytest.raises(NsyspipeError, match=cause):
        read_bench(tmp_path / "bench.json")
