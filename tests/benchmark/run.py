"""Time whole `nsyspipe` processes against their targets: python -m tests.benchmark.run [--keep FOLDER].

It needs 4 GB of disk and, for `json.load`, 6 GB of memory. The exit status is 1 if a target is missed.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

from nsyspipe.errors import NsyspipeError
from nsyspipe.support.nsys import find_nsys
from nsyspipe.support.text import table
from tests.benchmark.generate import SAMPLES, tile_export, tile_kineto

NSYSPIPE = [sys.executable, "-m", "nsyspipe"]
JSON_LOAD = [sys.executable, "-c", "import json, sys; json.load(open(sys.argv[1]))"]


@dataclass(frozen=True, order=True)
class Cost:
    wall_s: float
    cpu_s: float
    peak_gb: float


def measure(command):
    began = time.perf_counter()
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)


class Benchmark:
    def __init__(self, folder, runs):
        self.folder, self.runs = folder, runs
        self.targets = []

    def input(self, name, generate, *arguments):
        path = self.folder / name
        if not path.exists():
            # In a process of its own: a child's peak memory starts at its parent's.
            partial = path.with_suffix(".partial")
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(generate, (partial, *arguments))
            partial.rename(path)
        return path

    def export(self, ranks, repeats):
        return self.input(f"{ranks}x{repeats}.sqlite", tile_export, ranks, repeats)

    def time(self, commands):
        """Each command's median time and highest peak. They take turns, since a machine's speed drifts."""
        rounds = [[measure(command) for command in commands.values()] for _ in range(self.runs)]
        costs = []
        for label, runs in zip(commands, zip(*rounds, strict=True), strict=True):
            cost = replace(sorted(runs)[self.runs // 2], peak_gb=max(run.peak_gb for run in runs))
            span = f"{min(runs).wall_s:.2f} to {max(runs).wall_s:.2f}"
            print(f"{label:<44} {cost.wall_s:7.2f} {cost.cpu_s:7.2f} {cost.peak_gb:8.2f}  {span}", flush=True)
            costs.append(cost)
        return costs

    def at_most(self, label, value, limit):
        self.targets.append((label, f"{value:.2f}", f"{limit:g}", "met" if value <= limit else "MISSED"))


def attribute(path):
    return [*NSYSPIPE, "attribute", path, "--json"]


def start_up(benchmark):
    helping, small, usual = benchmark.time(
        {
            "--help": [*NSYSPIPE, "--help"],
            "hf_glm5.sqlite.xz": attribute(SAMPLES / "hf_glm5.sqlite.xz"),
            "a capture of SGLang": attribute(SAMPLES / "servers" / "sglang_moe"),
        }
    )
    benchmark.at_most("--help, s", helping.wall_s, 0.3)
    benchmark.at_most("hf_glm5, s", small.wall_s, 1.5)
    benchmark.at_most("a capture of SGLang, s", usual.wall_s, 1.5)


def beside_nsys_stats(benchmark, label, path, *flags):
    """Our time over that of `nsys stats`."""
    summed = [find_nsys(), "stats", "-r", "cuda_gpu_kern_sum", path]
    ours, theirs = benchmark.time({label: [*attribute(path), *flags], "  nsys stats on it": summed})
    benchmark.at_most(f"{label}, GB", ours.peak_gb, 1)
    return ours.wall_s / theirs.wall_s


def large(benchmark):
    share = beside_nsys_stats(benchmark, "5.7 million eager kernels", benchmark.export(8, 8))
    benchmark.at_most("  their time over nsys stats'", share, 0.5)


def replays(benchmark):
    """A real server's graphs, with its model, so that operators are found too."""
    path = benchmark.input("replays.sqlite", tile_export, 8, 28, "servers/vllm_dense/trace")
    manifest = json.loads((SAMPLES / "servers" / "vllm_dense" / "manifest.json").read_text())
    (config := benchmark.folder / "config.json").write_text(json.dumps(manifest["model_config"]))
    share = beside_nsys_stats(benchmark, "1,455 replays on 8 ranks", path, "--model", config, "--tp", "1")
    benchmark.at_most("  their time over nsys stats'", share, 1)


def scaling(benchmark):
    base, longer, wider = benchmark.time(
        {
            "1 rank, 4 repeats": attribute(benchmark.export(1, 4)),
            "1 rank, 40 repeats": attribute(benchmark.export(1, 40)),
            "10 ranks, 4 repeats": attribute(benchmark.export(10, 4)),
        }
    )
    benchmark.at_most("10 times the steps, times the time", longer.wall_s / base.wall_s, 12)
    benchmark.at_most("10 times the ranks, times the memory", wider.peak_gb / base.peak_gb, 10)


def pytorch(benchmark):
    path = benchmark.input("1gb.trace.json", tile_kineto, 10**9)
    ours, theirs = benchmark.time({"1 GB PyTorch trace": attribute(path), "json.load": [*JSON_LOAD, path]})
    benchmark.at_most("PyTorch trace, GB", ours.peak_gb, 1)
    benchmark.at_most("PyTorch trace, time over json.load's", ours.wall_s / theirs.wall_s, 1)


def main():
    parts = {part.__name__: part for part in (start_up, large, replays, scaling, pytorch)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep the inputs here, and use them again"
    )
    parser.add_argument("--runs", type=int, default=5, help="of each command")
    parser.add_argument("--only", choices=parts, action="append")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        benchmark = Benchmark(options.keep or Path(temporary), max(1, options.runs))
        benchmark.folder.mkdir(parents=True, exist_ok=True)
        print(
            f"{f'{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}':<44}  wall s   CPU s  peak GB  range"
        )
        for name in options.only or parts:
            try:
                parts[name](benchmark)
            except NsyspipeError as error:  # for want of nsys
                benchmark.targets.append((name, "", "", f"not run: {error}"))
    print("", *table([("target", "measured", "at most", ""), *benchmark.targets], "<>><"), sep="\n")
    return any(target[-1] == "MISSED" for target in benchmark.targets)


if __name__ == "__main__":
    sys.exit(main())
