"""Runs a network forwards and backwards on patches of one shape."""

from __future__ import annotations

import numpy as np

from sepdask.geometry import Shape
from sepdask.kernels.codegen.jit import LANES
from sepdask.kernels.codegen.vector import FLOAT_BYTES
from sepdask.kernels.network.architecture import Architecture, as_3d
from sepdask.kernels.network.filtering import apply_filters, filter_gradients
from sepdask.kernels.network.mixing import gate, matrix_gradients, mix, mix_transposed
from sepdask.kernels.network.resampling import add_upsampled, assign, downsample, fold, pad
from sepdask.kernels.network.tape import Memory, Operation, Tape, Tensor


class Backpropagation:
    """Fill ``parameters`` and ``image`` (C, *shape), and call `forward`. Then read ``outputs``,
    write the loss's gradient for them into ``errors``, and call `backward`.

    A patch is treated as a whole image. Its ``shape`` must be whole cells of the coarsest scale.
    """

    def __init__(self, network: Architecture, shape: Shape) -> None:
        if np.remainder(shape, cell := network.cell(len(network.pooling))).any():
            raise ValueError(f"a patch of {shape} is not made of whole cells of {cell}")
        self._network, self._shape, self._memory = network, shape, Memory()
        self.parameters = np.zeros(network.size, np.float32)
        self._sums = np.zeros((network.size, LANES), np.float32)
        self._forward: list[list[Operation]] = []
        self._backward: list[list[Operation]] = []
        image = self._tensor(network.n_channels, 0)
        outputs, errors = self._add_scale(0, image, None)
        self.image, self.outputs, self.errors = (
            self._memory.view(tensor).reshape(-1, *shape) for tensor in (image, outputs, errors)
        )
        self._tapes = [list(map(Tape, steps)) for steps in (self._forward, self._backward[::-1])]

    def forward(self) -> None:
        for tape in self._tapes[0]:
            tape.run()

    def backward(self) -> None:
        """Add this patch's gradient to the sum that `take_gradient` returns."""
        for tape in self._tapes[1]:
            tape.run()

    def take_gradient(self) -> np.ndarray:
        """The parameters' gradient, summed over the patches since the last call."""
        gradient = self._sums @ np.ones(LANES, np.float32)
        self._sums[...] = 0
        return gradient

    def _tensor(self, n_channels: int, scale: int, depth: int | None = None) -> Tensor:
        network = self._network
        shape = as_3d(tuple(np.floor_divide(self._shape, network.cell(scale)).tolist()))
        return self._memory.tensor(n_channels, shape, network.padding(scale), depth or shape[0])

    def _add_scale(
        self, scale: int, values: Tensor, gradient: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Record a scale and all coarser ones. Return its output, and the gradient of that."""
        network = self._network
        for stage in network.encoder(scale):
            values, gradient = self._add_stage(stage, values, gradient)
        assert gradient is not None
        if scale < len(network.pooling):
            factors = as_3d(network.pooling[scale])
            pooled, of_pooled = (self._tensor(values.n_channels, scale + 1) for _ in range(2))
            self._forward.append([downsample(pooled, values, factors, mean=True)])
            # The sum's gradient is also the skipped values', so the two share a tensor.
            self._backward.append(
                [add_upsampled(gradient, gradient, of_pooled, factors, mean=True)]
            )
            coarse, of_coarse = self._add_scale(scale + 1, pooled, of_pooled)
            merged = self._tensor(values.n_channels, scale)
            self._forward.append([add_upsampled(merged, values, coarse, factors)])
            self._backward.append([downsample(of_coarse, gradient, factors, mean=False)])
            values = merged
        for stage in network.decoder(scale):
            values, gradient = self._add_stage(stage, values, gradient)
        return values, gradient

    def _add_stage(
        self, stage: int, source: Tensor, of_source: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        network, shape = self._network, self._network.stages[stage]
        output, gradient = (self._tensor(shape.width, shape.scale) for _ in range(2))
        mixing, rectify = network.mixing(self.parameters, stage), network.is_rectified(stage)
        weights, sums = mixing.ctypes.data, self._sums_for(mixing.ctypes.data)
        skipped, of_skipped = (source, gradient) if shape.residual else (None, None)
        backward = [
            gate(gradient, output if rectify else None, self._sums_for(mixing[-1].ctypes.data))
        ]
        if (filters := network.filters(self.parameters, stage)) is None:
            assert of_source is not None
            forward = [mix(output, source, weights, skipped, rectify=rectify)]
            backward.append(matrix_gradients(gradient, source, sums))
            backward.append(mix_transposed(of_source, gradient, weights, of_skipped))
        else:
            filtered, of_filtered = (
                self._tensor(len(mixing) - 1, shape.scale, 1) for _ in range(2)
            )
            lines, (lag, *reach) = self._tensor(4, shape.scale, 1), as_3d(shape.reach, 0)
            forward = [
                pad(source, tuple(reach)),
                apply_filters(filters, filtered, source, lines).delayed(lag),
                mix(output, filtered, weights, skipped, rectify=rectify).delayed(lag),
            ]
            taps = self._sums_for(filters.address)
            through = [
                mix_transposed(of_filtered, gradient, weights, None),
                filter_gradients(filters, of_filtered, source, lines, filtered, of_source, taps),
                matrix_gradients(gradient, filtered, sums),
            ]
            if of_source is not None:
                backward.append(assign(of_source, of_skipped))
            backward += [operation.delayed(lag) for operation in through]
            if of_source is not None:
                backward.append(fold(of_source, tuple(reach)).delayed(2 * lag))
        self._forward.append(forward)
        self._backward.append(backward)
        return output, gradient

    def _sums_for(self, address: int) -> int:
        """The address of the partial sums of the gradient of the parameter at ``address``."""
        index = (address - self.parameters.ctypes.data) // FLOAT_BYTES
        return self._sums[index].ctypes.data
