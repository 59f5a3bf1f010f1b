"""The curve that a network's input passes through: linear near 0, then a fourth root.

It brings faint and bright objects closer. It takes only square roots, which all CPUs round alike.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from sepdask.kernels.codegen.vector import Emitter, Value
from sepdask.kernels.network.tensors import constant

_FIXED_POINT = 1.5  # about where objects lie, in normalised units


def curves(knees: Sequence[float]) -> np.ndarray:
    """(C, 2): the factors before and after the root, for curves that bend at ``knees``."""
    before = 1 / np.array(knees, float)
    after = _FIXED_POINT / (np.sqrt(np.sqrt(_FIXED_POINT * before + 1)) - 1)
    return np.stack([before, after], axis=1).astype(np.float32)


def compressed(image: np.ndarray, knees: Sequence[float]) -> np.ndarray:
    """A normalised float32 ``image`` (C, *spatial) after the curves. No knees leave it as it is."""
    if not knees:
        return image
    before, after = curves(knees).T.reshape(2, -1, *[1] * (image.ndim - 1))
    return np.copysign((np.sqrt(np.sqrt(np.abs(image) * before + 1)) - 1) * after, image)


def compress(e: Emitter, values: Value, before: Value, after: Value) -> Value:
    """`compressed`, for a vector."""
    builder, one = e.builder, constant(e, 1)

    def call(name: str, *arguments: Value) -> Value:
        kind = ir.FunctionType(one.type, [one.type] * len(arguments))
        function = cgutils.get_or_insert_function(
            builder.module, kind, f"llvm.{name}.v{e.lanes}f32"
        )
        return builder.call(function, arguments)

    root = call("sqrt", call("sqrt", builder.fadd(builder.fmul(call("fabs", values), before), one)))
    return call("copysign", builder.fmul(builder.fsub(root, one), after), values)
