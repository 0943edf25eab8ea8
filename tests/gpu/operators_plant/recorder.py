"""Inside a server: profile a few steps, with or without graphs. See record_operators.py."""

import json
import lzma
import traceback
from contextlib import suppress
from pathlib import Path

import torch

CATEGORIES = {
    "kernel",
    "gpu_memcpy",
    "gpu_memset",
    "cuda_runtime",
    "cuda_driver",
    "cpu_op",
    "user_annotation",
}
ARGUMENTS = {"correlation", "device", "stream", "grid", "bytes", "Input Dims", "graph node id"}

with suppress(ImportError):
    from triton.runtime.autotuner import Autotuner

    # Tuning the prefill kernels of linear attention takes minutes, and changes no kernel's place.
    _prune = Autotuner.prune_configs
    Autotuner.prune_configs = lambda self, keywords: _prune(self, keywords)[:1]


def _mark(module, name):
    ranges = []

    def push(*_):
        ranges.append(torch.profiler.record_function(f"module {name}").__enter__())

    def pop(*_):
        ranges.pop().__exit__(None, None, None)

    return [module.register_forward_pre_hook(push), module.register_forward_hook(pop)]


class Recorder:
    """Follows `order.json`, which is written while the server is idle, so all ranks begin in one step."""

    def __init__(self):
        self.order, self.step, self.hooks = None, 0, []

    def __call__(self, owner):
        if not Path("order.json").exists():
            return
        try:
            order = json.loads(Path("order.json").read_text())
            self.step = self.step + 1 if order == self.order else 0
            self.order = order
            self.advance(owner, **order)
        except Exception:
            traceback.print_exc()

    def advance(self, owner, label, mode, skip, steps):
        sglang = hasattr(owner, "tp_worker")
        runner = owner.tp_worker.model_runner if sglang else owner
        model = runner.model if sglang else runner.get_model()
        if self.step == 0 and mode != "graph":
            (self.eager_sglang if sglang else self.eager_vllm)(runner, mode)
            if not self.hooks:
                self.hooks = [_mark(module, name) for name, module in model.named_modules() if name]
        if self.step == skip:
            activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
            self.profile = torch.profiler.profile(activities=activities, record_shapes=mode != "graph")
            self.profile.start()
        if self.step == skip + steps:
            torch.cuda.synchronize()
            self.profile.stop()
            self.save(label, model)

    def eager_sglang(self, runner, mode):
        from sglang.srt.model_executor.runner_utils import capture_mode

        runner.decode_cuda_graph_runner.can_run_graph = lambda _: False
        capture_mode.is_capture_mode = mode == "as_captured"  # models then use their second stream

    def eager_vllm(self, runner, _mode):
        """The compiled code still runs, so the kernels are those of the graph."""
        if manager := getattr(runner, "cudagraph_manager", None):
            manager._graphs_captured = False
        else:
            runner.cudagraph_dispatcher.keys_initialized = False

    def save(self, label, model):
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        raw = Path(f"{label}.{rank}.raw")
        self.profile.export_chrome_trace(str(raw))
        trace = json.loads(raw.read_text(errors="replace"), strict=False)
        events = [
            event | {"args": {key: value for key, value in event.get("args", {}).items() if key in ARGUMENTS}}
            for event in trace["traceEvents"]
            if event.get("cat") in CATEGORIES
        ]
        kept = {
            "schemaVersion": 1,
            "deviceProperties": trace.get("deviceProperties", [])[:1],
            "distributedInfo": {"rank": rank},
            "weights": {name: list(each.shape) for name, each in model.named_parameters() if each.dim() > 1},
            "traceEvents": events,
        }
        Path(f"{label}.{rank}.json.xz").write_bytes(lzma.compress(json.dumps(kept).encode(), preset=2))


record = Recorder()
