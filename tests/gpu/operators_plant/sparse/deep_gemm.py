"""Lets the servers' own GLM-5 code run without DeepGEMM, and SGLang's without FlashMLA.

Each stand-in launches one kernel that is named like the real one and writes random numbers. So the order of
a layer's kernels is real, and the times of these two are not.
"""

import sys
import types

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count"])
def sm90_fp8_paged_mqa_logits(out, count):
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + index, tl.rand(1, index), index < count)


@triton.jit(do_not_specialize=["count"])
def sparse_attn_fwd_kernel(out, count):
    index = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + index, tl.rand(1, index) / 100, index < count)


def _written(kernel, *shape, dtype):
    out = torch.empty(shape, dtype=dtype, device="cuda")
    kernel[(triton.cdiv(out.numel(), 1024),)](out, out.numel())
    return out


def _logits(rows, length):
    padded = triton.cdiv(length, 256) * 256
    return _written(sm90_fp8_paged_mqa_logits, rows, padded, dtype=torch.float32)[:, :length]


def fp8_paged_mqa_logits(_q, _cache, weights, _lengths, _table, _schedule, length, **_):
    return _logits(len(weights), length)


def fp8_mqa_logits(_q, keys, weights, *_, **__):
    return _logits(len(weights), len(keys[0]))


fp8_fp4_paged_mqa_logits, fp8_fp4_mqa_logits = fp8_paged_mqa_logits, fp8_mqa_logits


def get_num_sms():
    return torch.cuda.get_device_properties(0).multi_processor_count


def get_paged_mqa_logits_metadata(_lengths, _block_size, sms, **_):
    return torch.zeros(sms + 1, 2, dtype=torch.int32, device="cuda")


def _sparse_attention(q, d_v=512, **_):
    return _written(sparse_attn_fwd_kernel, *q.shape[:2], d_v, dtype=q.dtype), None, None


_flash_mla = types.ModuleType("sglang.kernels.ops.attention.flash_mla_interface")
_flash_mla.flash_mla_sparse_fwd = _sparse_attention
sys.modules[_flash_mla.__name__] = _flash_mla
