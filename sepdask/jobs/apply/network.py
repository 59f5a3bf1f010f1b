"""An ONNX network as a function of one block, run by ONNX Runtime on one thread."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from importlib.util import find_spec
from typing import Any

import numpy as np

from sepdask.errors import InputError, MissingInputError
from sepdask.geometry import Shape
from sepdask.storage.local import expand_path

_DOWNSAMPLING = {"Conv", "ConvInteger", "QLinearConv", "MaxPool", "AveragePool", "LpPool"}


@dataclass(frozen=True)
class OnnxNetwork:
    """A network with one input of (batch, channels, [z,] y, x). Its first output is the result.

    ``n_channels`` and the lengths in ``shape`` are None where the network takes any. ``step`` is
    its total downsampling along each axis, to which blocks are aligned.
    """

    name: str
    content: bytes = field(repr=False)
    input_name: str
    dtype: np.dtype
    n_channels: int | None
    shape: tuple[int | None, ...]
    step: Shape

    @classmethod
    def load(cls, path: Any) -> OnnxNetwork:
        """Read and check the file, with any weights that are kept beside it."""
        if not (find_spec("onnx") and find_spec("onnxruntime")):
            raise InputError(
                "ONNX networks need onnx and onnxruntime. "
                "In a clone of sepdask, run: pip install '.[onnx]'"
            )
        import onnx
        from google.protobuf.message import DecodeError

        if not (file := expand_path(path)).is_file():
            raise MissingInputError(f"The network {path} does not exist, or is not a local file.")
        try:
            model = onnx.load(file, format="protobuf")
            onnx.checker.check_model(model)
        except (DecodeError, onnx.checker.ValidationError) as error:
            raise InputError(
                f"{path} is not a valid ONNX network ({str(error).splitlines()[0]}). Export it "
                "again. For a sepdask model, use segment."
            ) from None
        weights = {tensor.name for tensor in model.graph.initializer}
        inputs = [each for each in model.graph.input if each.name not in weights]
        tensor = inputs[0].type.tensor_type if len(inputs) == 1 else None
        if tensor is None or len(tensor.shape.dim) not in (4, 5):
            raise InputError(
                f"{path} must have one input, of shape (batch, channels, y, x) or "
                "(batch, channels, z, y, x). Export it so."
            )
        _, channels, *shape = (
            dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim
        )
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        step = _total_stride(model.graph, len(shape))
        content = model.SerializeToString()
        return cls(str(path), content, inputs[0].name, dtype, channels, tuple(shape), step)

    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    def __call__(self, block: np.ndarray) -> np.ndarray:
        batch = block.reshape(1, -1, *block.shape[-len(self.shape) :]).astype(self.dtype)
        return self._session.run(None, {self.input_name: batch})[0][0]

    @cached_property
    def _session(self) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.enable_cpu_mem_arena = False  # which would keep the largest call's memory
        options.log_severity_level = 4  # errors are raised as well
        return onnxruntime.InferenceSession(self.content, options, ["CPUExecutionProvider"])

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_session"}


def _total_stride(graph: Any, ndim: int) -> Shape:
    """The largest product of strides along any path through the graph."""
    ones = np.ones(ndim, int)
    strides: dict[str, np.ndarray] = {}
    for node in graph.node:
        stride = np.max([ones, *(strides.get(name, ones) for name in node.input)], axis=0)
        for attribute in node.attribute if node.op_type in _DOWNSAMPLING else ():
            if attribute.name == "strides" and len(attribute.ints) == ndim:
                stride = stride * attribute.ints
        strides |= dict.fromkeys(node.output, stride)
    return tuple(np.max([ones, *strides.values()], axis=0).tolist())
