"""A separable layer whose inference on the CPU runs on sepdask's kernels."""

import torch
from torch import nn
from torch.nn import functional

from sepdask.kernels.separable.batches import filter_and_mix


class CompiledSeparable(nn.Sequential):
    """The stages of a `separable_layer`. PyTorch runs them wherever the kernels cannot."""

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        *filters, mix = self
        if not self._can_compile(images):
            return super().forward(images)
        padded = images
        for stage in filters:
            if any(margins := stage._reversed_padding_repeated_twice):
                mode = stage.padding_mode.replace("zeros", "constant")
                padded = functional.pad(padded, margins, mode)
        rows = [
            s.weight.detach().numpy().reshape(s.groups, -1, max(s.kernel_size)) for s in filters
        ]
        dilations = [stage.dilation[axis] for axis, stage in enumerate(filters)]
        spans = (step * (own.shape[2] - 1) for own, step in zip(rows, dilations, strict=True))
        if any(n <= span for n, span in zip(padded.shape[2:], spans, strict=True)):
            return super().forward(images)  # which says that they are too small
        weights = mix.weight.flatten(1).T
        biases = torch.zeros_like(weights[0]) if mix.bias is None else mix.bias
        matrix = torch.cat([weights, biases[None]]).contiguous().numpy()
        taps = [own.swapaxes(1, 2).copy() for own in rows]
        found = filter_and_mix(padded.detach().movedim(0, -1).numpy(), taps, dilations, matrix)
        return torch.from_numpy(found).movedim(-1, 0).contiguous()

    def _can_compile(self, images: torch.Tensor) -> bool:
        *filters, mix = self
        is_plain = mix.groups == 1 and all(max(stage.stride) == 1 for stage in filters)
        is_batch = images.ndim == len(filters) + 2 and images.shape[1] == filters[0].in_channels
        is_float = all(t.is_cpu and t.dtype == torch.float32 for t in (images, mix.weight))
        # A trace would record the result as a constant.
        is_recorded = torch.is_grad_enabled() or torch.jit.is_tracing()
        is_recorded |= torch.compiler.is_compiling()
        return is_plain and is_batch and is_float and images.numel() > 0 and not is_recorded
