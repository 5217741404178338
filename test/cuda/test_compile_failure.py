"""A kernel that fails to compile, within Triton's own machinery for compiling in parallel."""

import errno

import pytest
from support.kernels import launcher
from triton.runtime._async_compile import active_mode

from groot_thor_ros.backends.triton.autotune import Autotuner


def compile_onto_a_full_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def test_every_attempt_is_told_the_real_cause():
    for _attempt in range(2):
        with pytest.raises(OSError, match="No space left"):
            with Autotuner(launcher(), "bf16")._compiling():
                kernel = active_mode.get().submit("kernel", compile_onto_a_full_disk, None)
            kernel.result()
