"""One name for one thing, in the terminal and on the pages."""

from nsyspipe.result import KERNEL_LINES, Attribution

CAUSES = {
    "host_code": "host code",
    "launch": "kernel launches",
    "graph_launch": "graph launches",
    "cuda_call": "other CUDA calls",
}
# A bare `attention` is always the ledger's line.
BLOCK_NAMES = {"attention": "attention block", "mlp": "mlp block", "other": "outside the layers"}


def operator_name(role: str) -> str:
    """Some roles are spelled like a ledger line, which holds other kernels."""
    return f"{role} operator" if role in KERNEL_LINES else role


def percent(result: Attribution, amount: float) -> str:
    return f"{result.percent(amount):.1f}"
