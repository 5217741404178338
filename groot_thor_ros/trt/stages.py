"""The names that export, build and run time agree on. Tensors of one name are one buffer in all engines."""

from pathlib import Path

from torch import Tensor

from groot_thor_ros.model.inputs import Inputs

STAGES = ("vision", "language", "context", "dit")
"""One engine each, named as the first part of their layers' names. `dit` runs once for every denoising step."""


def named(inputs: Inputs) -> dict[str, Tensor]:
    """What a call brings to the engines."""
    text = inputs.text._asdict()
    return {"patches": inputs.patches, **text, "state": inputs.state, "actions": inputs.start, "gain": inputs.gain}


def stage_of(layer: str) -> str:
    return layer.partition(".")[0]


def product_node(layer: str) -> str:
    return f"{layer}/product"


def graph_file(folder: Path, stage: str) -> Path:
    return folder / f"{stage}.onnx"


def graph_weights_file(graph: Path) -> Path:
    return graph.with_suffix(".weights")


def engine_file(folder: Path, stage: str) -> Path:
    return folder / f"{stage}.engine"
