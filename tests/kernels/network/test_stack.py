import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import correlate1d

from sepdask.kernels.network.stack_program import (
    GradientWorkspace,
    Stack,
    StackWorkspace,
    StageShape,
)


@st.composite
def stacks(draw):
    """A stack with random numbers, an image for it, and the shape of its output."""
    ndim = draw(st.sampled_from([2, 3]))

    def on_axes(*choices):
        return tuple(draw(st.sampled_from(choices)) for _ in range(ndim))

    shapes = [StageShape.undilated(draw(st.sampled_from([3, 16, 32])), on_axes(1, 3, 9))]
    for _ in range(draw(st.integers(0, 3))):
        residual = draw(st.booleans())
        width = shapes[-1].width if residual else draw(st.sampled_from([5, 16, 40]))
        shapes.append(StageShape(width, on_axes(1, 3, 5), on_axes(1, 2), residual))
    shapes.append(StageShape.undilated(draw(st.sampled_from([1, 3])), (1,) * ndim))
    stack = Stack(draw(st.integers(1, 3)), draw(st.sampled_from([2, 16, 20])), shapes)
    rng, numbers = np.random.default_rng(draw(st.integers(0, 99))), stack.zeros()
    for k, shape in enumerate(shapes):
        inputs = stack.inputs(k)
        weights = rng.standard_normal((len(inputs) + 1, shape.width)) / len(inputs) ** 0.5
        stack.mixing(numbers, k)[[*inputs, -1], : shape.width] = weights
        for taps in stack.factors(numbers, k):
            random = rng.standard_normal((len(taps), len(inputs))) / len(taps) ** 0.5
            taps[:, inputs] = random if len(taps) > 1 else 1
    shape = on_axes(1, 2, 7, 10)
    image = rng.standard_normal((stack.n_channels, *stack.context(shape))).astype(np.float32)
    return stack, numbers, image, shape


def scipy_logits(stack, numbers, image):
    numbers, values = numbers.astype(float), np.repeat(image, stack.n_filters, 0).astype(float)
    for k, shape in enumerate(stack.shapes):
        inputs, filtered = stack.inputs(k), values.copy()
        reaches = [n // 2 * step for n, step in zip(shape.taps, shape.dilations, strict=True)]
        for axis, taps in enumerate(stack.factors(numbers, k)):
            spread = np.zeros((2 * reaches[axis] + 1, len(inputs)))
            spread[:: shape.dilations[axis]] = taps[:, inputs]
            pairs = zip(filtered, spread.T, strict=True)
            filtered = np.stack([correlate1d(plane, weights, axis) for plane, weights in pairs])
        mixing = stack.mixing(numbers, k)[:, : shape.width]
        mixed = np.moveaxis(np.tensordot(filtered, mixing[inputs], (0, 0)) + mixing[-1], -1, 0)
        values = (mixed + values if shape.residual else mixed)[
            :, *(slice(reach, -reach or None) for reach in reaches)
        ]
        if k < len(stack.shapes) - 1:
            values = np.maximum(values, 0)
    return values


def loaded(workspace, numbers, image, shape):
    workspace.parameters[...], workspace.image(shape)[...] = numbers, image
    return workspace


@settings(max_examples=25)
@given(stacks(), st.integers(0, 5))
def test_logits_are_scipys_in_a_workspace_of_any_size(case, spare):
    stack, numbers, image, shape = case
    workspace = StackWorkspace(stack, tuple(n + spare for n in shape))
    logits = loaded(workspace, numbers, image, shape).run(shape)
    np.testing.assert_allclose(logits, scipy_logits(stack, numbers, image), atol=1e-4, rtol=1e-4)


@settings(max_examples=15)
@given(stacks())
def test_gradients_are_the_slopes_of_scipys_logits(case):
    stack, numbers, image, shape = case
    workspace, rng = loaded(GradientWorkspace(stack, shape), *case[1:]), np.random.default_rng(0)
    workspace.begin()
    errors = rng.standard_normal((stack.shapes[-1].width, *shape))
    for _ in range(2):  # the gradients of a batch add up
        workspace.run(shape)
        workspace.add(errors / 2)
    for k in range(len(stack.shapes)):
        for part in range(len(shape) + 1):
            direction = np.zeros(stack.size)
            view = [*stack.factors(direction, k), stack.mixing(direction, k)][part]
            view[...] = rng.standard_normal(view.shape) * (len(view) > 1)
            direction *= numbers != 0
            up, down = (scipy_logits(stack, numbers + h * direction, image) for h in (1e-8, -1e-8))
            slope = np.sum((up - down) * errors) / 2e-8
            scale = np.abs(workspace.gradient * direction).sum()
            assert workspace.gradient @ direction == pytest.approx(slope, abs=1e-4 * scale + 1e-5)


def test_a_tile_larger_than_the_workspace_is_refused():
    stack = Stack(1, 2, [StageShape.undilated(4, (3, 3)), StageShape.undilated(1, (1, 1))])
    with pytest.raises(ValueError, match="does not fit"):
        StackWorkspace(stack, (4, 4)).run((4, 5))
