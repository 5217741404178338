"""Running the kernels on the GPU where there is one, and else in Triton's interpreter."""

import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from groot_thor_ros.backends.gpu import Gpu, find_gpu
from groot_thor_ros.backends.triton.launcher import Launcher

# The interpreter stands in for a GPU with PDL, TMA and 4-bit weights in slabs, or for one without any of those.
GPU = find_gpu() or Gpu("interpreter", (9, 0), torch.device("cpu"), processors=4, shared_bytes=227 << 10)
OLDER_GPU = replace(GPU, capability=min(GPU.capability, (8, 9)), shared_bytes=min(GPU.shared_bytes, 99 << 10))
THOR_LIKE_GPU = replace(GPU, capability=(11, 0)) if GPU.has_tma else GPU  # TMA, but 4-bit weights in rows.
DEVICE = GPU.device
_TORCH = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn}
_INTEGER_PTX = {
    "and.b32": np.bitwise_and,
    "xor.b32": np.bitwise_xor,
    "shr.u32": np.right_shift,
    "mad.lo.u32": lambda a, b, c: a * b + c,
    "prmt.b32": lambda a, _, picks: sum((a >> 8 * (picks >> 4 * i & 3) & 255) << 8 * i for i in range(4)),
}
_patch_language = interpreter._patch_lang
_patched_modules = set()


def launcher(gpu=GPU):
    return Launcher(gpu)


def _convert(values, source, target, _rounding=None):
    bits = torch.from_numpy(np.array(values, order="C").reshape(-1).view(np.uint8))
    exact = bits.view(_TORCH[source.name]).float()
    result = (exact.clamp(-448, 448) if target.is_fp8() else exact).to(_TORCH[target.name])
    return result.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}").reshape(np.shape(values))


def _dot(_builder, a, b, total, *_):
    if a.dtype.scalar.is_int8():
        result = total.data + (a.data.astype(float) @ b.data.astype(float)).astype(np.int32)
        return interpreter.TensorHandle(result, total.dtype.scalar)
    left, right = (_convert(x.data, x.dtype.scalar, tl.float32).view(np.float32) for x in (a, b))
    result = total.data
    for k in range(0, left.shape[1], 16):  # As tensor cores do, so that the depth of a tile changes no rounding.
        result = (left[:, k : k + 16].astype(float) @ right[k : k + 16] + result).astype(np.float32)
    return interpreter.TensorHandle(result, total.dtype.scalar)


def _inline_ptx(_builder, text, _constraints, values, *_):
    """Runs the very instructions of `ptx.widen_nibbles`. Waits and prefetches do nothing here."""
    if text.startswith("tanh"):
        result = interpreter.TensorHandle(np.tanh(values[0].data), tl.float32)
    elif "satfinite" in text:
        result = interpreter.TensorHandle(values[0].data.clip(-65504, 65504).astype(np.float16), tl.float16)
    elif "cvt.pack.sat.s8" in text:
        result = interpreter.TensorHandle(
            np.nan_to_num(values[0].data).round().clip(-128, 127).astype(np.int8), tl.int8
        )
    elif "mad.lo" in text:
        packed, group = values
        words = np.ascontiguousarray(packed.data).view(np.uint32)
        registers = {"$1": words, "$2": group.data[..., :: 4 // packed.data.itemsize].astype(np.uint32)}
        for operation, target, sources in re.findall(r"(\w[\w.]+) (\S+), ([^;]+);", text.partition(";")[2]):
            operands = [registers[x] if x in registers else np.uint32(int(x, 0)) for x in sources.split(", ")]
            registers[target] = _INTEGER_PTX[operation](*operands)
        result = interpreter.TensorHandle(np.ascontiguousarray(registers["$0"]).view(packed.data.dtype), packed.dtype)
    else:
        result = values[0] if values else interpreter.TensorHandle(np.zeros(1, np.int32), tl.int32)
    return SimpleNamespace(get_result=lambda _: result)


def _patch_once(function):
    if function.__module__ not in _patched_modules:
        _patched_modules.add(function.__module__)
        _patch_language(function)
    return SimpleNamespace(restore=lambda: None)


# The interpreter truncates to bf16, multiplies its bit patterns, misrounds FP8 and runs no PTX.
# Give it the GPU's arithmetic.
interpreter._convert_float = _convert
interpreter.InterpreterBuilder.create_dot = _dot
interpreter.InterpreterBuilder.create_inline_asm = _inline_ptx

# Most of its time went to patching Triton anew for each device function, and to overflow checks that are never read.
interpreter._patch_lang = _patch_once
interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
