"""Operations that mix the channels of each voxel of a plane, and their gradients."""

from __future__ import annotations

from sepdask.kernels.codegen.jit import LANES
from sepdask.kernels.codegen.vector import FLOAT_BYTES, Emitter, Value
from sepdask.kernels.network.tape import STEP, VECTORS, Operands, Operation, Tensor


def mix(
    target: Tensor, source: Tensor, weights: int, residual: Tensor | None, *, rectify: bool
) -> Operation:
    """``target = residual + biases + source @ matrix``, then perhaps a ReLU.

    At ``weights`` lies the matrix (inputs, outputs), and then the biases.
    """
    variant = (_group(target.n_channels, 4), False, residual is not None, rectify)
    return Operation.of(_mix, variant, target, source, residual or target, weights)


def mix_transposed(
    target: Tensor, gradient: Tensor, weights: int, residual: Tensor | None
) -> Operation:
    """``target = residual + gradient @ matrix.T``: the gradient of the source of `mix`."""
    variant = (_group(target.n_channels, 4), True, residual is not None, False)
    return Operation.of(_mix, variant, target, gradient, residual or target, weights)


def gate(gradient: Tensor, output: Tensor | None, bias_gradients: int) -> Operation:
    """Zero the ``gradient`` where a ReLU's ``output`` is 0, and add it to the biases' gradients."""
    return Operation.of(_gate, [output is not None], gradient, output or gradient, bias_gradients)


def matrix_gradients(gradient: Tensor, source: Tensor, sums: int) -> Operation:
    """Add ``source.T @ gradient`` to ``sums``, which holds a vector for each of its elements."""
    variant = (_group(source.n_channels, 2), _group(gradient.n_channels, 4))
    return Operation.of(_outer_products, variant, gradient, source, sums)


def _group(count: int, most: int) -> int:
    """How many of ``count`` channels to handle at once."""
    return max(n for n in range(1, most + 1) if count % n == 0)


def _mix(
    e: Emitter, group: int, transposed: int, adds: int, rectify: int, row: Value, z: Value
) -> None:
    operands = Operands(e, row)
    target, source, residual = operands.tensors(3)
    (weights,) = operands.integers(1)
    n_in, n_out = source.n_channels, target.n_channels
    in_stride, out_stride = (1, n_in) if transposed else (n_out, 1)
    biases = e.at(weights, e.at(0, n_in, n_out), FLOAT_BYTES)
    target_plane, source_plane, residual_plane = (t.at(e, z) for t in (target, source, residual))

    def start(output: Value, at: Value) -> Value:
        value = e.load(e.at(residual_plane, output, residual.channel), at) if adds else e.zero
        return value if transposed else e.builder.fadd(value, e.splat(biases, output))

    with e.loop(0, target.run, STEP) as first, e.loop(0, n_out, group) as first_output:
        places = [e.at(first, vector) for vector in VECTORS]
        outputs = [e.at(first_output, k) for k in range(group)]
        sums = [[e.accumulator(start(output, at)) for at in places] for output in outputs]
        with e.loop(0, n_in) as channel:
            values = [e.load(e.at(source_plane, channel, source.channel), at) for at in places]
            for output, totals in zip(outputs, sums, strict=True):
                index = e.at(e.at(0, channel, in_stride), output, out_stride)
                weight = e.splat(weights, index, pinned=True)
                for total, value in zip(totals, values, strict=True):
                    e.add_product(total, value, weight)
                    e.pin(total)
        for output, totals in zip(outputs, sums, strict=True):
            for total, at in zip(totals, places, strict=True):
                value = e.at_least(e.total(total), e.zero) if rectify else e.total(total)
                e.store(value, e.at(target_plane, output, target.channel), at)


def _gate(e: Emitter, rectified: int, row: Value, z: Value) -> None:
    operands, builder = Operands(e, row), e.builder
    gradient, output = operands.tensors(2)
    (sums,) = operands.integers(1)
    with e.loop(0, gradient.n_channels) as channel:
        values, outputs = gradient.at(e, z, channel), output.at(e, z, channel)
        place = e.at(0, channel, LANES)
        total = e.accumulator(e.load(sums, place))
        with e.loop(0, gradient.run, STEP) as first:
            subtotal = None
            for at in (e.at(first, vector) for vector in VECTORS):
                value = e.load(values, at)
                if rectified:
                    is_open = builder.fcmp_ordered(">", e.load(outputs, at), e.zero)
                    e.store(value := builder.select(is_open, value, e.zero), values, at)
                subtotal = value if subtotal is None else builder.fadd(subtotal, value)
            builder.store(builder.fadd(e.total(total), subtotal), total)
        e.store(e.total(total), sums, place)


def _outer_products(e: Emitter, n_rows: int, n_columns: int, row: Value, z: Value) -> None:
    operands = Operands(e, row)
    gradient, source = operands.tensors(2)
    (sums_at,) = operands.integers(1)
    gradients, sources, width = gradient.at(e, z), source.at(e, z), gradient.n_channels
    with e.loop(0, source.n_channels, n_rows) as top, e.loop(0, width, n_columns) as left:
        rows = [e.at(top, k) for k in range(n_rows)]
        columns = [e.at(left, k) for k in range(n_columns)]
        places = [e.at(0, e.at(column, i, width), LANES) for i in rows for column in columns]
        sums = [e.accumulator(e.load(sums_at, place)) for place in places]
        with e.loop(0, gradient.run, LANES) as at:
            lefts = [e.load(e.at(sources, i, source.channel), at) for i in rows]
            rights = [e.load(e.at(gradients, j, gradient.channel), at) for j in columns]
            for total, (a, b) in zip(sums, ((a, b) for a in lefts for b in rights), strict=True):
                e.add_product(total, a, b)
        for total, place in zip(sums, places, strict=True):
            e.store(e.total(total), sums_at, place)
