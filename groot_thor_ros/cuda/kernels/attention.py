"""Attention over short sequences: a program for each head and block of queries."""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from groot_thor_ros.cuda.kernels.common import store_as
from groot_thor_ros.cuda.launcher import Launcher, Operand


@triton.jit
def _scores(
    q: tl.tensor, k: tl.tensor, rows: tl.tensor, columns: tl.tensor, end: tl.tensor, CAUSAL: tl.constexpr
) -> tl.tensor:
    visible = columns[None, :] < end
    if CAUSAL:
        visible &= columns[None, :] <= rows[:, None]
    return tl.where(visible, tl.dot(q, k.T), float("-inf"))


@triton.jit(do_not_specialize=["queries", "keys"], do_not_specialize_on_alignment=["queries", "keys"])
def attention_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    length: tl.tensor,
    out: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    q_stride: tl.tensor,
    kv_stride: tl.tensor,
    out_scale: tl.tensor,
    SHARPNESS: tl.constexpr,
    HEADS: tl.constexpr,
    SHARED: tl.constexpr,
    HEAD: tl.constexpr,
    CAUSAL: tl.constexpr,
    EARLY_KEYS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        gdc_launch_dependents()
    head, group = tl.program_id(1), tl.program_id(2)
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    columns, channels = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_D)[None, :]
    wanted = (rows[:, None] < queries) & (channels < HEAD)
    end = keys if length is None else tl.load(length)
    if CAUSAL:
        end = tl.minimum(end, (tl.program_id(0) + 1) * BLOCK_M)
    offsets = (group * keys + columns[:, None]) * kv_stride + head // SHARED * HEAD + channels
    present = (columns[:, None] < end) & (channels < HEAD)
    q += (group * queries + rows[:, None]) * q_stride + head * HEAD + channels

    if OVERLAP and not EARLY_KEYS:
        gdc_wait()
    if not EARLY_KEYS:
        q_block = tl.load(q, mask=wanted, other=0.0)
    k_block = tl.load(k + offsets, mask=present, other=0.0)
    v_block = tl.load(v + offsets, mask=present, other=0.0)
    if OVERLAP and EARLY_KEYS:
        gdc_wait()
    if EARLY_KEYS:
        q_block = tl.load(q, mask=wanted, other=0.0)

    scores = _scores(q_block.to(k_block.dtype), k_block, rows, columns, end, CAUSAL) * SHARPNESS
    peak = tl.max(scores, 1)
    shares = tl.exp2(scores - peak[:, None])
    total = tl.sum(shares, 1)
    mixed = tl.dot(shares.to(v_block.dtype), v_block)
    for first in range(BLOCK_N, end, BLOCK_N):
        present = (first + columns[:, None] < end) & (channels < HEAD)
        k_next = tl.load(k + first * kv_stride + offsets, mask=present, other=0.0)
        v_next = tl.load(v + first * kv_stride + offsets, mask=present, other=0.0)
        scores = _scores(q_block.to(k_next.dtype), k_next, rows, first + columns, end, CAUSAL) * SHARPNESS
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(shares, 1)
        mixed = tl.dot(shares.to(v_next.dtype), v_next, mixed * fade[:, None])
        peak = new_peak
    out += (group * queries + rows[:, None]) * (HEADS * HEAD) + head * HEAD + channels
    store_as(out, mixed * (1 / total)[:, None], wanted, out_scale)


def attention(
    launcher: Launcher,
    name: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    head_size: int,
    length: Tensor | None,
    groups: int,
    causal: bool,
    into: Operand,
) -> Tensor:
    """As `Attend`, before its product. `q`, `k` and `v` may be column slices of wider tensors."""
    assert q.stride(1) == k.stride(1) == 1 and k.stride() == v.stride()
    queries, keys, heads = len(q) // groups, len(k) // groups, q.shape[1] // head_size
    # Keys that the preceding product did not make can be fetched while it still runs.
    early_keys = q.untyped_storage() is not k.untyped_storage()
    name = f"{name} {'self' if not early_keys else 'image' if length is None else 'text'}"

    def options() -> dict[str, list]:
        widths = [n for n in (64, 128, 256, 512) if n < 2 * keys and n * head_size <= 256 * 128] or [64]
        shapes = [(16, 4), (16, 2), (16, 1), (32, 2), (32, 4), (64, 4), (128, 8), (16, 8)]
        shapes = [(m, warps) for m, warps in shapes if m < 2 * queries or m == 16]
        return {
            "tile": [(m, n, w) for m, w in shapes for n in widths if m * n <= w * 4096 and n * head_size <= w * 6144]
        }

    block_m, block_n, warps = launcher.choose(name, (queries, keys, groups, head_size), options)["tile"]
    out = q.new_empty(q.shape, dtype=into.dtype)
    launcher.launch(
        attention_kernel,
        (triton.cdiv(queries, block_m), heads, groups),
        q,
        k,
        v,
        length,
        out,
        queries,
        keys,
        q.stride(0),
        k.stride(0),
        into.scale,
        SHARPNESS=math.log2(math.e) / math.sqrt(head_size),
        HEADS=heads,
        SHARED=q.shape[1] // k.shape[1],
        HEAD=head_size,
        CAUSAL=causal,
        EARLY_KEYS=early_keys,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_D=max(16, triton.next_power_of_2(head_size)),
        num_warps=warps,
        num_stages=2,
    )
    return out
