"""Make the convolutions of a trained PyTorch network separable."""

from collections import OrderedDict
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

from sepdask.errors import SepdaskError, check_bool, whole_number


class MissingExtraError(SepdaskError, ImportError):
    """An optional dependency is not installed."""


def separate_network(
    network: Any,
    *,
    rank: int | Mapping[str, int],
    examples: Any = None,
    compiled: bool = False,
    seed: int = 0,
) -> Any:
    """Return a copy of a ``torch.nn.Module`` whose Conv2d and Conv3d layers are separable.

    The filters that read one input channel are approximated together, by `approximate`.

    Parameters
    ----------
    rank
        Separable filters for each input channel, in every layer that is wider than 1 on several
        axes. Or a mapping from names in ``network.named_modules()`` to ranks, for only those.
    examples
        A batch of the network's inputs from its training data, or an iterable of batches. Each new
        layer is then fitted to the old layer's responses to them.
    compiled
        Run the new layers on sepdask's kernels, for inference on one CPU core. The copy then needs
        sepdask to be loaded.
    """
    compiled = check_bool("compiled", compiled)
    seed = whole_number("seed", seed, minimum=0)
    if find_spec("torch") is None:
        raise MissingExtraError("separate_network needs PyTorch: pip install 'sepdask[torch]'")
    from sepdask.learn.pytorch.layers import chosen_layers, separable_layer, with_replacements
    from sepdask.learn.pytorch.refit import example_batches, refit

    ranks = chosen_layers(network, rank)
    batches = None if examples is None else example_batches(examples)
    replacements = {layer: separable_layer(layer, k, seed) for layer, k in ranks.items()}
    if batches is not None:
        refit(network, replacements, batches)
    if compiled:
        from sepdask.learn.pytorch.compiled import CompiledSeparable

        for layer, stages in replacements.items():
            own = CompiledSeparable(OrderedDict(stages.named_children()))
            replacements[layer] = own.train(stages.training)
    return with_replacements(network, replacements)
