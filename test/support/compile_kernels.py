"""Compiles the kernels for a GPU that need not be present, and prints what came out as JSON.

Run it without TRITON_INTERPRET, with compute capabilities such as 110 as its arguments.
"""

import json
import math
import re
import sys
import tempfile
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from groot_thor_ros.backends.gpu import Gpu
from groot_thor_ros.backends.triton.backend import bind_for_kernels
from groot_thor_ros.backends.triton.kernels import copy, resize
from groot_thor_ros.backends.triton.kernels.attention import KeyValues
from groot_thor_ros.backends.triton.launcher import Launcher
from groot_thor_ros.backends.triton.layers import fuse
from groot_thor_ros.checkpoint.spec import read_spec
from groot_thor_ros.core.types import Size
from groot_thor_ros.model.inputs import Inputs, Shape, TextInputs, text_inputs
from groot_thor_ros.model.network import empty_network
from groot_thor_ros.model.synthetic import write_metadata
from groot_thor_ros.quant.linear import QuantizedLinear
from groot_thor_ros.quant.recipe import load_recipe

META = torch.device("meta")
GPUS = {
    87: Gpu("Orin", (8, 7), META, 16, 163 << 10),
    89: Gpu("RTX 4090", (8, 9), META, 128, 99 << 10),
    90: Gpu("H100", (9, 0), META, 132, 227 << 10),
    110: Gpu("Thor", (11, 0), META, 20, 227 << 10),
    120: Gpu("RTX 5090", (12, 0), META, 170, 99 << 10),
}
MATRIX_INSTRUCTION = re.compile(r"\b(tcgen05\.mma|wgmma\.mma_async|mma\.sync)\b")


class AbsentDriver:
    def __init__(self, capability):
        self.capability = capability

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


class Compiler(Launcher):
    """Compiles the first launch of each kind, checks that it would fit on the GPU, and notes its instructions."""

    def __init__(self, gpu):
        super().__init__(gpu, mode="compile")
        self.kinds = set()
        self.instructions = {}

    def launch(self, kernel, grid, *arguments, **constants):
        name = kernel.__name__.removesuffix("_kernel")
        tma = None
        if name == "gemm":  # The latest look-up was this launch's own: "dit.blocks.qkv int4 ...".
            key, tunable = self.used.popitem()
            layer, format, *_ = key.split()
            tma = tunable.config["tma"]
            name = f"{layer.partition('.')[0]} {format.removeprefix('torch.')}"
        kind = (name, tma, *(constants.get(key) for key in ("EPILOGUE", "KIND", "HADAMARD")))
        kind += tuple(argument.ONE_BLOCK.value for argument in arguments if isinstance(argument, KeyValues))
        self.used.clear()
        if kind in self.kinds:
            return
        self.kinds.add(kind)
        compiled = super().launch(kernel, grid, *arguments, **constants)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= self.gpu.shared_bytes, (name, constants)
        if name.endswith("int4"):
            check_widening(compiled.asm["ttgir"])
        if constants.get("EPILOGUE") != "attention":
            self.instructions.setdefault(name, set()).update(MATRIX_INSTRUCTION.findall(compiled.asm["ptx"]))


def check_widening(ir):
    """Widened weights stay in registers, and four bytes that are widened together are of one row."""
    assert not re.search(r"local_alloc %.*xi8", ir)
    for line in re.findall(r".*mad\.lo.*packed_element = 4.*", ir):
        assert re.search(r"-> tensor<\w+xi8, #ttg.dot_op<{opIdx = 0, .*kWidth = 4}>>", line), line


def quantized(linear, format, static):
    """Only its shapes and types are real."""
    outputs, inputs = linear.out_features, linear.in_features
    tensors = {"weight_scale": torch.ones(outputs, device=META), "input_scale": torch.ones(()) if static else None}
    if format == "int4":
        tensors["weight"] = torch.empty(outputs, inputs // 2, dtype=torch.uint8, device=META)
        tensors["group_step"] = torch.empty(outputs, inputs // 128, dtype=torch.uint8, device=META)
        tensors["group_offset"] = tensors["group_step"].to(torch.int8)
    else:
        tensors["weight"] = linear.weight.to(torch.float8_e4m3fn if format == "fp8" else torch.int8)
    return QuantizedLinear(format, torch.float16, inputs, hadamard=0 if static else 64, **tensors)


def only_compiled(kernel, compiler):
    """A context for a kernel that is launched without a `Launcher`."""
    run = kernel.run

    def compile_kernel(*arguments, **options):
        assert run(*arguments, **options | {"warmup": True}).asm["cubin"]
        compiler.instructions[kernel.__name__.removesuffix("_kernel")] = set()

    return patch.object(kernel, "run", compile_kernel)


def compile_for(capability, folder):
    """The full-size network as `--precision int4` makes it, but with bf16 for its 16-bit layers; a resize; a copy."""
    triton.runtime.driver.set_active(AbsentDriver(capability))
    gpu = GPUS[capability]
    spec = read_spec(write_metadata(folder, size="n1.7"), embodiment="new_embodiment")
    network = empty_network(spec, torch.bfloat16)
    plan = load_recipe("int4").for_backend(has_fp8=gpu.has("fp8")).plan(dict(network.linears()))
    for name, linear in list(network.linears()):
        format = plan[name].encoding
        if format != "fp16":
            network.set_submodule(name, quantized(linear, format, format == "fp8" or name.endswith("attend.out")))
    compiler = Compiler(gpu)
    fuse(network, compiler)
    shape = Shape(2, Size(256, 256), 128)  # The keys of the text take two blocks, and those of the images one.
    text = TextInputs(*(x.to(META) for x in text_inputs(shape.prompt(spec), torch.zeros(400, 2048))))
    patches, state, start, gain = (torch.empty(x, device=META) for x in [(512, 768), (1, 132), (40, 132), (40, 1)])
    inputs = Inputs(patches, text, state, start, gain)
    bound_network = bind_for_kernels(network, shape)
    bound_network(inputs)
    for tunable in compiler.configs.tunables.values():  # A choice that the full-size model lacks on an H100.
        if "weights" in tunable.space.get("tma", ()):
            tunable.config["tma"] = "weights"
    bound_network(inputs)

    with only_compiled(resize.resize_kernel, compiler):
        camera = Size(640, 480)
        make_patches = resize.PatchMaker(camera, spec.images.steps(camera), spec.architecture.vision, META)
        values = 3 * math.prod(spec.images.model_size([camera]))
        make_patches(torch.empty(1, 480, 640, 3, dtype=torch.uint8), torch.empty(values))
    with only_compiled(copy.copy_kernel, compiler):
        copy.copy(torch.empty(40, 132), torch.empty(40, 132))
    return {name: " ".join(sorted(found)) for name, found in compiler.instructions.items()}


if __name__ == "__main__":
    results = {}
    for argument in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):
            try:
                results[argument] = compile_for(int(argument), Path(scratch))
            except Exception:
                results[argument] = traceback.format_exc()
    print(json.dumps(results))
