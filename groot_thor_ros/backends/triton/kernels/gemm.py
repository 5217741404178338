"""The one GEMM kernel: out = epilogue(x W^T), for weights of 16, 8 or 4 bits."""

from typing import NamedTuple

import triton
import triton.language as tl

from groot_thor_ros.backends.triton.kernels import attention, epilogue, int4, ptx
from groot_thor_ros.backends.triton.kernels.store import Destination, Pointer, load_channel_scale, store


class GemmWeights(NamedTuple):
    """A kernel argument: a layer's constants."""

    ptr: Pointer
    """[N, K], or 4-bit weights in rows (int8) or in slabs (int32), as `int4.py` describes."""
    stride: int
    groups_ptr: Pointer
    """For 4-bit weights in rows, from `int4.pack_groups`."""
    scale_ptr: Pointer
    bias_ptr: Pointer
    """float32 [N] both. FP8 weights have the same scale for every output."""


class Lookahead(NamedTuple):
    """A kernel argument: the weights of the next GEMM, some of which this one moves into L2 for it."""

    ptr: Pointer
    """uint8."""
    at_start: int
    at_end: int
    """How many bytes each program fetches before its main loop, and after it. At least one of the two is 0."""


@triton.jit
def _zeros(ROWS: tl.constexpr, BLOCK_N: tl.constexpr, x_ptr: tl.tensor, SWAP: tl.constexpr) -> tl.tensor:
    """An accumulator for so many rows of x."""
    dtype: tl.constexpr = tl.int32 if x_ptr.dtype.element_ty.is_int8() else tl.float32
    if SWAP:
        return tl.zeros((BLOCK_N, ROWS), dtype)
    else:
        return tl.zeros((ROWS, BLOCK_N), dtype)


@triton.jit
def _accumulate(
    sums: tl.tensor,
    w_block: tl.tensor,
    x_desc: tl.tensor,
    x_ptr: tl.tensor,
    corner: tl.tuple,
    bounds: tl.tuple,
    EVEN_K: tl.constexpr,
    SWAP: tl.constexpr,
) -> tl.tensor:
    """`sums`, plus the product of `w_block` with the block of x that starts at `corner`. x has the shape `bounds`."""
    first_m, first_k = corner
    M, K = bounds
    BLOCK_K: tl.constexpr = w_block.shape[1]
    if x_desc is not None:
        x_block = x_desc.load([first_m, first_k])
    else:
        m = first_m + tl.arange(0, sums.shape[1] if SWAP else sums.shape[0])[:, None]
        k = tl.arange(0, BLOCK_K)[None, :]
        in_row = True if EVEN_K else first_k + k < K
        x_block = tl.load(x_ptr + m * K + k + tl.multiple_of(first_k, BLOCK_K), mask=(m < M) & in_row, other=0.0)
    if SWAP:
        return tl.dot(w_block, x_block.T, sums, out_dtype=sums.dtype)
    else:
        return tl.dot(x_block, w_block.T, sums, out_dtype=sums.dtype)


@triton.jit
def _prefetch_tile(
    w: GemmWeights, first_n: tl.tensor, width: tl.tensor, first_k: tl.tensor, length: tl.tensor, BLOCK_N: tl.constexpr
) -> None:
    """Start moving the weights of so many outputs and inputs into L2."""
    if w.ptr.dtype.element_ty.is_int32():
        corner = w.ptr + first_n // int4.SLAB * w.stride + first_k // int4.CHUNK * int4.SLAB_WORDS
        slab_bytes = length * 4 * int4.SLAB_WORDS // int4.CHUNK
        ptx.prefetch_long_rows(corner, 4 * w.stride, slab_bytes, tl.cdiv(width, int4.SLAB))
    else:
        ITEM_BITS: tl.constexpr = w.ptr.dtype.element_ty.primitive_bitwidth
        WEIGHT_BITS: tl.constexpr = ITEM_BITS if w.groups_ptr is None else 4
        corner = w.ptr + first_n * w.stride + first_k * WEIGHT_BITS // ITEM_BITS
        ptx.prefetch_short_rows(corner, w.stride * ITEM_BITS // 8, length * WEIGHT_BITS // 8, width, BLOCK_N)


@triton.jit
def _prefetch_share(ptr: tl.tensor, length: tl.tensor) -> None:
    """Start moving this program's share into L2. The shares have `length` bytes each, and lie one after another."""
    program = (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(0) + tl.program_id(0)
    ptx.prefetch_long_rows(ptr + program * length, 0, length, 1)


@triton.jit
def _load_row_scale(row_scale_ptr: tl.tensor, m: tl.tensor, M: tl.tensor, LOAD: tl.constexpr) -> tl.tensor:
    """The scales of the rows `m`. They are ones where x has none, or where they are not to be loaded yet."""
    if LOAD and row_scale_ptr is not None:
        return tl.load(row_scale_ptr + m, mask=m < M, other=0.0)
    else:
        return tl.full(m.shape, 1.0, tl.float32)


@triton.jit
def _finish(
    sums: tl.tensor,
    m: tl.tensor,
    row_scale: tl.tensor,
    preloaded: tl.tuple,
    tile: tl.tuple,
    out: Destination,
    extra: tl.tuple,
    EPILOGUE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PAIR_DISTANCE: tl.constexpr,
) -> None:
    """Scale the sums [rows `m`, BLOCK_N], add the bias, apply the epilogue, and store."""
    M, N, first_n, width, scale, bias, gain, channel_scale = tile
    BLOCK_N: tl.constexpr = sums.shape[1]
    n = first_n + tl.arange(0, BLOCK_N)
    in_tile = tl.arange(0, BLOCK_N) < width
    y = sums.to(tl.float32) * scale * row_scale[:, None] + bias[None, :]

    if EPILOGUE == "rope":
        if first_n < extra.width:  # Else the tile has only values.
            if extra.gain_ptr is not None:
                y = epilogue.rms_norm_head(y, gain, extra, in_tile)
            rotation = epilogue.load_rotation(extra, m, n, M) if preloaded is None else preloaded
            y = epilogue.rotate(y, rotation, n < extra.width, PAIR_DISTANCE)
    elif EPILOGUE == "attention":
        parts, only_block, end = preloaded
        q = tl.where(in_tile[None, :], y, 0.0)
        ends = tl.full(m.shape, end, tl.int32)
        # As many stages of keys as the main loop has of inputs would take all of shared memory, or more.
        y = attention.attend([q], parts, extra, only_block, first_n, end, ends, STAGES=2)[0]
    y = epilogue.activate(y, ACTIVATION, PAIR_DISTANCE)

    SHRINK: tl.constexpr = BLOCK_N // y.shape[1]
    columns = tl.arange(0, y.shape[1])[None, :]
    offsets = (tl.program_id(2) * M + m[:, None]) * (N // SHRINK) + first_n // SHRINK + columns
    store(out, offsets, y * channel_scale, (m[:, None] < M) & (columns < width // SHRINK))


_UNSPECIALIZED = ["M", "prefetch_k", "early_launch"]


@triton.jit(do_not_specialize=_UNSPECIALIZED, do_not_specialize_on_alignment=_UNSPECIALIZED)
def gemm_kernel(
    x_desc: tl.tensor,  # TMA descriptors of x for BLOCK_M rows and for TAIL_M rows, and of W; or None
    tail_desc: tl.tensor,
    w_desc: tl.tensor,  # W as [bands, rows of a band, K]. TMA fetches nothing past the end of a band
    x_ptr: tl.tensor,  # [M, K]
    row_scale_ptr: tl.tensor,  # float32 [M], or None
    w: GemmWeights,
    out: Destination,  # [splits of K, M, N], or N / 2 after swiglu
    extra: tl.tuple,  # What the epilogue needs: a `Rope`, `KeyValues` or None
    lookahead: Lookahead,  # Or None
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    split_length: tl.tensor,  # How much of K one program sums (split-K)
    prefetch_k: tl.tensor,  # How much of that it moves into L2 while the preceding kernel runs
    early_launch: tl.tensor,  # If not 0, the next kernel may start before the main loop, and else after it
    EPILOGUE: tl.constexpr,  # `rope`, or `attention` of a tile that is one head's queries
    ACTIVATION: tl.constexpr,
    PAIR_DISTANCE: tl.constexpr,  # See `Pairing`
    TILE_N: tl.constexpr,  # Columns of a tile
    BLOCK_N: tl.constexpr,  # The same, rounded up to a power of two
    BLOCK_M: tl.constexpr,  # A tile has BLOCK_M + TAIL_M rows, each a power of two or 0
    TAIL_M: tl.constexpr,
    BLOCK_K: tl.constexpr,  # Inputs in one pipeline stage. For 4-bit weights in rows it is one chunk
    EVEN_K: tl.constexpr,  # BLOCK_K divides K
    K_ALIGNMENT: tl.constexpr,  # A power of two that divides K
    SWAP: tl.constexpr,  # Compute W x^T, whose rows of x need not come in 64s, and whose W may be in registers
    SPARE_REGISTERS: tl.constexpr,  # The RoPE table may be loaded before the main loop
    WAIT_IN_LOOP: tl.constexpr,  # Wait for the preceding kernel within the main loop, and else before it
    PDL: tl.constexpr,
) -> None:
    """The grid is (row tiles, column tiles, splits of K)."""
    SLABS: tl.constexpr = w.ptr.dtype.element_ty.is_int32()
    HALVES: tl.constexpr = 1 if w.groups_ptr is None else 2  # Blocks of x for each block of W
    K = K // K_ALIGNMENT * K_ALIGNMENT  # The same number, but now the compiler knows how wide loads may be.
    first_m = tl.program_id(0) * (BLOCK_M + TAIL_M)
    first_n = tl.program_id(1) * TILE_N
    first_k = tl.program_id(2) * split_length
    first_block = first_k // BLOCK_K
    width = tl.minimum(TILE_N, N - first_n)
    length = tl.minimum(split_length, K - first_k)
    # Unless the assembler can see that the loop runs at least once, it may serialise the matrix instructions.
    blocks = tl.maximum(tl.cdiv(length, BLOCK_K), 1)
    m = first_m + tl.arange(0, BLOCK_M)
    n = first_n + tl.arange(0, BLOCK_N)
    in_tile = tl.arange(0, BLOCK_N) < width

    # Whatever is constant is fetched now, while the preceding kernel still runs.
    if PDL:
        prefetch_length = tl.where(first_m == 0, tl.minimum(prefetch_k, length), 0)
        _prefetch_tile(w, first_n, width, first_k, prefetch_length, BLOCK_N)
    if SLABS:
        BLOCK_WORDS: tl.constexpr = BLOCK_K // int4.CHUNK * int4.SLAB_WORDS
        slabs_ptr = w.ptr + first_n // int4.SLAB * w.stride + first_block * BLOCK_WORDS
        slabs = int4.load_slabs(slabs_ptr, w.stride, width, BLOCK_N, BLOCK_K)
    if w.scale_ptr is None:
        scale = 1.0
    elif x_ptr.dtype.element_ty.is_fp8():
        scale = tl.load(w.scale_ptr)
    else:
        scale = tl.load(w.scale_ptr + n, mask=in_tile, other=0.0)[None, :]
    bias = tl.load(w.bias_ptr + n, mask=in_tile & (first_k == 0), other=0.0)
    SHRINK: tl.constexpr = 2 if ACTIVATION == "swiglu" else 1
    channel_scale = load_channel_scale(out, first_n // SHRINK + tl.arange(0, BLOCK_N // SHRINK)[None, :], N // SHRINK)
    gain = 1.0
    preloaded = None
    if EPILOGUE == "rope":
        if extra.gain_ptr is not None:
            gain = tl.load(extra.gain_ptr + n, mask=in_tile & (n < extra.width), other=1.0)
        if SPARE_REGISTERS:
            preloaded = epilogue.load_rotation(extra, m, n, M)
    elif EPILOGUE == "attention":
        end = attention.valid_keys(extra)
        parts = [tl.arange(0, BLOCK_N)[None, :]]
        preloaded = (parts, attention.preload(extra, first_n, end, parts, PDL), end)
    if x_desc is not None:
        ptx.prefetch_first_descriptor()
    if lookahead is not None:
        _prefetch_share(lookahead.ptr, lookahead.at_start)

    if PDL and not WAIT_IN_LOOP:
        ptx.wait()
        if early_launch:
            ptx.launch_dependents()
    sums = _zeros(BLOCK_M, BLOCK_N, x_ptr, SWAP)
    row_scale = _load_row_scale(row_scale_ptr, m, M, not WAIT_IN_LOOP)
    if TAIL_M:
        tail_m = first_m + BLOCK_M + tl.arange(0, TAIL_M)
        tail_sums = _zeros(TAIL_M, BLOCK_N, x_ptr, SWAP)
        tail_scale = _load_row_scale(row_scale_ptr, tail_m, M, not WAIT_IN_LOOP)
    for iteration in range(blocks):
        block = first_block + iteration
        if HALVES == 2:
            groups = tl.load(w.groups_ptr + block * N + n, mask=in_tile, other=0)
        if SLABS:
            loaded = int4.widen_slabs(slabs, BLOCK_N, BLOCK_K)
            next_ptr = slabs_ptr + tl.minimum(iteration + 1, blocks - 1) * BLOCK_WORDS
            slabs = int4.load_slabs(next_ptr, w.stride, width, BLOCK_N, BLOCK_K)
        elif w_desc is not None:
            band = w_desc.shape[1]
            loaded = w_desc.load([first_n // band, first_n % band, block * (BLOCK_K // HALVES)])
            loaded = loaded.reshape(BLOCK_N, BLOCK_K // HALVES)
        else:
            k = block * (BLOCK_K // HALVES) + tl.arange(0, BLOCK_K // HALVES)[None, :]
            in_row = True if EVEN_K else k < w.stride
            loaded = tl.load(w.ptr + n[:, None] * w.stride + k, mask=in_tile[:, None] & in_row, other=0.0)

        x_k = first_k + (ptx.after_wait(iteration, early_launch) if WAIT_IN_LOOP else iteration) * BLOCK_K
        for half in tl.static_range(HALVES):
            w_block = int4.widen_half(loaded, groups[:, None], half) if HALVES == 2 else loaded
            half_k = x_k + half * (BLOCK_K // HALVES)
            sums = _accumulate(sums, w_block, x_desc, x_ptr, (first_m, half_k), (M, K), EVEN_K, SWAP)
            if TAIL_M:
                tail_corner = (first_m + BLOCK_M, half_k)
                tail_sums = _accumulate(tail_sums, w_block, tail_desc, x_ptr, tail_corner, (M, K), EVEN_K, SWAP)

        # The row scales must be read after the wait. Within the loop, their latency is hidden.
        if WAIT_IN_LOOP and row_scale_ptr is not None:  # noqa: SIM102 (this condition is decided when compiling)
            if iteration == 0:
                ptx.wait()
                row_scale = _load_row_scale(row_scale_ptr, m, M, True)
                if TAIL_M:
                    tail_scale = _load_row_scale(row_scale_ptr, tail_m, M, True)

    if PDL:
        ptx.launch_dependents()
    if lookahead is not None:
        _prefetch_share(lookahead.ptr, lookahead.at_end)
    tile = (M, N, first_n, width, scale, bias, gain, channel_scale)
    _finish(sums.T if SWAP else sums, m, row_scale, preloaded, tile, out, extra, EPILOGUE, ACTIVATION, PAIR_DISTANCE)
    if TAIL_M:
        _finish(tail_sums.T, tail_m, tail_scale, None, tile, out, extra, EPILOGUE, ACTIVATION, PAIR_DISTANCE)
