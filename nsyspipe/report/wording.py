"""One name for one thing, in the terminal and on the pages."""

from nsyspipe.analysis.kernels.symbols import short_name
from nsyspipe.result import KERNEL_LINES, Attribution, HostSite
from nsyspipe.support.text import shorten

CAUSES = {
    "host_code": "host code",
    "launch": "kernel launches",
    "graph_launch": "graph launches",
    "cuda_call": "other CUDA calls",
}
# A bare `attention` is always the ledger's line.
BLOCK_NAMES = {"attention": "attention block", "mlp": "mlp block", "other": "outside the layers"}


def operator_name(role: str) -> str:
    """Some roles are spelled like a ledger line or a pass, which holds other kernels."""
    return f"{role} operator" if role in (*KERNEL_LINES, "draft") else role


def site_name(site: HostSite) -> str:
    """A range's name is no symbol: what it has in brackets tells it from others."""
    if site.kind == "cuda_call":
        return short_name(site.name or "")
    return f"host code: {shorten(site.name or 'outside any NVTX range', 60)}"


def percent(result: Attribution, amount: float) -> str:
    return f"{result.percent(amount):.1f}"
