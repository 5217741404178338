"""The kernels compile for, and fit on, every GPU that users have."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton


@pytest.mark.parametrize("capability", [87, 89, 90, 110, 120])
def test_compiles(capability):
    if capability == 110 and tuple(map(int, triton.__version__.split(".")[:2])) < (3, 7):
        pytest.skip("Triton's own assembler knows Thor from 3.7 on")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).parents[1] / "support/compile_kernels.py"
    done = subprocess.run([sys.executable, script, str(capability)], env=environment, capture_output=True, text=True)
    assert done.stdout.split()[1:] == ["attention_kernel", "norm_kernel", "product_kernel", "resize_kernel"], (
        done.stderr
    )
