"""Runs exported graphs without TensorRT: in ONNX Runtime or, for FP4, in ONNX's reference evaluator."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

# What ONNX Runtime does on bf16 on a CPU. It has no arithmetic for that type.
_MOVES = ("Cast", "Concat", "Gather", "Identity", "Reshape", "Slice", "Split", "Transpose")


class TRT_FP4DynamicQuantize(OpRun):
    """As TensorRT documents IDynamicQuantizeLayer, with ml_dtypes doing the rounding."""

    op_domain = "trt"

    def _run(self, x, scale, axis=None, block_size=None, scale_type=None):
        assert (axis, block_size, scale_type) == (-1, 16, TensorProto.FLOAT8E4M3FN)
        blocks = x.astype(np.float32).reshape(len(x), -1, block_size)
        scales = np.minimum(np.abs(blocks).max(-1) / (6 * scale), 448).astype(ml_dtypes.float8_e4m3fn)
        divisor = (scales.astype(np.float32) * scale)[..., None]
        values = np.divide(blocks, divisor, out=np.zeros_like(blocks), where=divisor > 0)
        return np.clip(values, -6, 6).reshape(x.shape).astype(ml_dtypes.float4_e2m1fn), scales


def runner(model):
    """A function from the graph's inputs to its outputs, as numpy arrays by name."""
    names = [output.name for output in model.graph.output]
    if any(node.domain == "trt" for node in model.graph.node):
        evaluator = ReferenceEvaluator(_in_float32(model, TensorProto.FLOAT16), new_ops=[TRT_FP4DynamicQuantize])
        return lambda inputs: dict(zip(names, evaluator.run(None, inputs), strict=True))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(_in_float32(model, TensorProto.BFLOAT16).SerializeToString(), options)

    def run(inputs):
        binding = session.io_binding()  # Unlike `session.run`, this takes bf16.
        outputs = {output.name: np.empty(*layout(output)) for output in model.graph.output}
        for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for name, x in arrays.items():
                bind(name, "cpu", 0, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape, x.ctypes.data)
        session.run_with_iobinding(binding)
        return outputs

    return run


def layout(described):
    """The shape and the numpy type of a graph's input or output."""
    tensor = described.type.tensor_type
    return tuple(side.dim_value for side in tensor.shape.dim), helper.tensor_dtype_to_np_dtype(tensor.elem_type)


def _in_float32(model, narrow):
    """A copy in which each operation on the `narrow` type computes in float32, and rounds its result."""
    model = onnx.shape_inference.infer_shapes(model)
    graph, nodes = model.graph, []
    typed = {x.name for x in (*graph.value_info, *graph.input) if x.type.tensor_type.elem_type == narrow}
    typed |= {x.name for x in graph.initializer if x.data_type == narrow}
    for node in graph.node:
        if node.op_type in _MOVES or not typed.intersection(node.input):
            nodes.append(node)
            continue
        for index, name in enumerate(node.input):
            if name in typed:
                node.input[index] = f"{node.name} wide {index}"
                nodes.append(helper.make_node("Cast", [name], [node.input[index]], to=TensorProto.FLOAT))
        nodes.append(node)
        if node.op_type != "QuantizeLinear" and node.domain != "trt":
            result, node.output[0] = node.output[0], f"{node.name} wide"
            typed.add(result)
            nodes.append(helper.make_node("Cast", [node.output[0]], [result], to=narrow))
    widened = helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)
    return helper.make_model(widened, opset_imports=model.opset_import, ir_version=model.ir_version)
