"""Runs a network forwards and backwards on patches of one shape."""

from __future__ import annotations

import numpy as np

from sepdask.geometry import Shape
from sepdask.kernels.codegen.vector import FLOAT_BYTES
from sepdask.kernels.network.architecture import Architecture, as_3d
from sepdask.kernels.network.compression import compressed
from sepdask.kernels.network.filtering import Filters
from sepdask.kernels.network.forward import (
    Forward,
    Pipeline,
    factors_between,
    filters_of,
    run_pipeline,
)
from sepdask.kernels.network.gradients import (
    AxisFilter,
    Gate,
    filter_along,
    filter_gradients,
    gate,
    matrix_gradient,
)
from sepdask.kernels.network.mixing import Mixing
from sepdask.kernels.network.packing import PackedParameters
from sepdask.kernels.network.program import Program, Step, rescaled
from sepdask.kernels.network.tensors import Tensor, aligned_zeros

_NO_REACH: Shape = (0, 0, 0)


class Backpropagation:
    """Fill ``parameters`` and ``image`` (C, *shape), and call `forward`. Then read ``outputs``,
    write the loss's gradient for them into ``errors``, and call `backward`.

    A patch is treated as a whole image. Its ``shape`` must be whole cells of the coarsest scale.
    """

    def __init__(self, network: Architecture, shape: Shape) -> None:
        if np.remainder(shape, cell := network.cell(len(network.pooling))).any():
            raise ValueError(f"a patch of {shape} is not made of whole cells of {cell}")
        self._network, self._shape = network, as_3d(shape)
        self.parameters = np.zeros(network.size, np.float32)
        self._packed, self._sums = PackedParameters(network), PackedParameters(network)
        self._zeros: dict[int, np.ndarray] = {}
        self._forward, self._steps = Forward(network, self._packed), list[Step]()
        image = Tensor(network.n_channels, (1, 1, 1), is_planar=True)
        outputs = self._forward.scales(0, image)
        errors = Tensor(outputs.width, outputs.cell)
        for tensor in image, errors, *(t for step in self._forward.steps for t in step.writes):
            tensor.allocate(tuple(np.floor_divide(self._shape, tensor.cell).tolist()))
        last = self._reverse_scale(0, errors)
        self._runs = [
            self._compiled(self._forward.steps, outputs),
            self._compiled(self._steps, last),
        ]
        self._input = self._view(image, network.n_channels)
        self.image = np.zeros(self._input.shape, np.float32)
        self.outputs, self.errors = (self._view(t, network.n_outputs) for t in (outputs, errors))

    def forward(self) -> None:
        self._packed.pack(self.parameters)
        self._input[...] = compressed(self.image, self._network.knees)
        Program.run(*self._runs[0])

    def backward(self) -> None:
        """Add this patch's gradient to the sum that `take_gradient` returns."""
        Program.run(*self._runs[1])

    def take_gradient(self) -> np.ndarray:
        """The parameters' gradient, summed over the patches since the last call."""
        gradient = self._sums.unpacked()
        self._sums.values[...] = 0
        return gradient

    def inputs_of(self, stage: int) -> np.ndarray:
        """What `forward` gave a stage after the first: (channels, *its scale's shape)."""
        return self._view(self._forward.ends[stage][0], self._network.n_inputs(stage))

    def _view(self, tensor: Tensor, n_channels: int) -> np.ndarray:
        assert tensor.array is not None
        values = np.moveaxis(tensor.array, -1, 0)[:n_channels]
        return values if self._network.ndim == 3 else values[:, 0]

    def _compiled(self, steps: list[Step], last: Tensor) -> tuple[Program, np.ndarray]:
        program, patch = Program(steps, {last: (0, 0)}), np.array([[(0, 0, 0), self._shape]])
        used = (
            t for s in steps for op in s.operations for t in op.operands if isinstance(t, Tensor)
        )
        boxes = {t: rescaled(patch, (1, 1, 1), t.cell) for t in used}
        program.allocate(boxes)
        return program, program.table(boxes)

    def _reverse_scale(self, scale: int, gradient: Tensor) -> Tensor:
        """Record the way back through a scale and all coarser ones, from its output's gradient."""
        network, of_pooled = self._network, None
        for stage in reversed(network.decoder(scale)):
            gradient = self._reverse_stage(stage, gradient, None)
        if scale < len(network.pooling):
            # The gradient of a sum is that of both its terms.
            of_coarse = Tensor(gradient.width, as_3d(network.cell(scale + 1)))
            factors = factors_between(gradient, of_coarse)
            pooling = Pipeline(Filters(gradient.width), pooled=factors, sums=True)
            box = Tensor(gradient.width, gradient.cell, is_stored=False)
            operation = run_pipeline(pooling, box, gradient, coarse=of_coarse)
            self._steps.append(Step([operation], {gradient: _NO_REACH}, [box, of_coarse]))
            of_pooled = self._reverse_scale(scale + 1, of_coarse)
        for stage in reversed(network.encoder(scale)):
            gradient, of_pooled = self._reverse_stage(stage, gradient, of_pooled), None
        return gradient

    def _reverse_stage(self, stage: int, gradient: Tensor, of_pooled: Tensor | None) -> Tensor:
        """Record the way back through a stage. Return the gradient of its source."""
        network, (source, output) = self._network, self._forward.ends[stage]
        places, sums = self._packed.addresses(stage), self._sums.addresses(stage)
        filters, is_residual = filters_of(network, stage), network.stages[stage].residual
        axes, cell = [axis for axis in range(3) if filters.taps[axis]], source.cell

        def scratch(role: str, k: int) -> Tensor:
            return Tensor(filters.width, cell, shares=(role, k, filters.width, cell))

        gated = Tensor(output.width, cell)
        variant = Gate(output.width, network.is_rectified(stage), None)
        if of_pooled:
            variant = variant._replace(pooled=factors_between(gradient, of_pooled))
        biases = sums.matrix + FLOAT_BYTES * filters.width * output.width
        operations = [gate(variant, gated, gradient, output, of_pooled or gradient, biases)]

        # What each axis's filter gave was not kept. Only the first one's gradient outlives a plane.
        passes = [AxisFilter(filters._replace(fan=filters.fan * (a == axes[0])), a) for a in axes]
        values = [source, *(scratch("values", k) for k in range(len(axes)))]
        of_values = [Tensor(filters.width, cell) for _ in values[:2]]
        of_values += [scratch("gradient", k) for k in range(2, len(values))]
        for k, one in enumerate(passes):
            operations.append(filter_along(one, values[k + 1], values[k], places.taps))
        operations.append(matrix_gradient(gated, values[-1], sums.matrix))
        unmix = Pipeline(Filters(output.width), Mixing(filters.width, is_residual and not axes))
        operations.append(
            run_pipeline(unmix, of_values[-1], gated, addresses=(places.transposed, 0, 0))
        )
        margin = 2 * filters.reach[2] * filters.width
        self._zeros[stage] = aligned_zeros(self._shape[2] * filters.width + 2 * margin)
        addresses = (places.taps, sums.taps, self._zeros[stage][margin:].ctypes.data)
        for k, one in reversed(list(enumerate(passes))):
            reverse = one._replace(is_residual=is_residual and k == 0)
            operations.append(
                filter_gradients(
                    reverse, of_values[k], of_values[k + 1], values[k], gated, addresses
                )
            )

        reads = dict.fromkeys(filter(None, (gradient, of_pooled)), _NO_REACH)
        if not axes:
            self._steps.append(Step(operations, reads, [gated, of_values[0]]))
            return of_values[0]
        self._steps.append(Step(operations[:-1], reads, [gated, *values[1:], *of_values[1:]]))
        reads = {gated: _NO_REACH, of_values[1]: filters.reach}
        self._steps.append(Step(operations[-1:], reads, [of_values[0]]))
        return of_values[0]
