"""The GPU, and the back ends that can run on it."""

from collections.abc import Iterator

import torch

from groot_thor_ros.bundle.machine import HARDWARE_FORMATS, find_gpu
from groot_thor_ros.doctor.check import Check, attempt
from groot_thor_ros.trt.library import tensorrt


def check_gpu() -> Iterator[Check]:
    if (gpu := find_gpu()) is None:
        cause = "torch finds none" if torch.version.cuda else "this torch is built without CUDA"
        yield Check("gpu", "warn", f"{cause}, so only the torch back end runs, on the CPU")
        return
    free, total = (size / 2**30 for size in torch.cuda.mem_get_info(gpu.device))
    yield Check(
        "gpu",
        "ok",
        f"{gpu.name}, compute capability {gpu.capability_text}, CUDA {torch.version.cuda}, "
        f"{free:.1f} of {total:.1f} GiB free; has {', '.join(filter(gpu.has, HARDWARE_FORMATS))}",
    )
    yield attempt("cuda back end", _triton, otherwise="warn")
    yield attempt("tensorrt back end", lambda: f"TensorRT {tensorrt().__version__}", otherwise="warn")


def _triton() -> str:
    from groot_thor_ros.cuda.backend import cuda_device

    cuda_device()
    import triton

    return f"Triton {triton.__version__}"
