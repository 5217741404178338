"""The kernels compile for, and fit on, every GPU that users have, and use the matrix instructions expected there."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton

MMA = "mma.sync"
WGMMA = "wgmma.mma_async"
TCGEN05 = "tcgen05.mma"

EXPECTED = [
    (87, "int8", MMA, MMA),
    (89, "fp8", MMA, MMA),
    (90, "fp8", WGMMA, WGMMA),
    # Triton has no tcgen05 for integers, as docs/thor.md explains. If this changes, so should that page.
    (110, "fp8", TCGEN05, MMA),
    (120, "fp8", MMA, MMA),
]


@pytest.fixture(scope="module")
def compiled():
    """For each compute capability, the instructions of each kind of kernel, or a traceback."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_DISABLE_LINE_INFO"] = "1"
    script = Path(__file__).parents[1] / "support/compile_kernels.py"
    capabilities = [str(capability) for capability, *_ in EXPECTED]
    done = subprocess.run([sys.executable, script, *capabilities], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


@pytest.mark.parametrize(("capability", "eight_bits", "for_floats", "for_integers"), EXPECTED)
def test_matrix_instructions(compiled, capability, eight_bits, for_floats, for_integers):
    if capability == 110 and tuple(map(int, triton.__version__.split(".")[:2])) < (3, 7):
        pytest.skip("Triton's own assembler knows Thor from 3.7 on")
    result = compiled[str(capability)]
    assert isinstance(result, dict), result
    assert result == {
        f"vision {eight_bits}": for_floats,
        "language int4": for_integers,
        "context int4": for_integers,
        "dit int4": for_integers,
        "vision bfloat16": for_floats,
        "context bfloat16": for_floats,
        "dit bfloat16": for_floats,
        "attention": for_floats,
        "norm": "",
        "resize": "",
        "copy": "",
    }
