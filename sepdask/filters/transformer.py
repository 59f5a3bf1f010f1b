"""A bank as a scikit-learn transformer. Nothing else in this layer imports scikit-learn."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags

from sepdask.errors import InputError
from sepdask.filters.banks import Bank
from sepdask.filters.convolution import check_bank, convolve
from sepdask.overlap import is_xarray


class BankTransformer(TransformerMixin, BaseEstimator):
    """Turns images into a table with a row for each voxel and a column for each filter.

    ``X`` is one image, a stack of them along a first axis, or a list. Rows follow the images, then
    C order, so the matching ``y`` is the labels raveled and joined. The other arguments are those
    of ``sepdask.convolve``.
    """

    def __init__(
        self,
        bank: Bank,
        *,
        method: str = "direct",
        mode: str = "reflect",
        cval: float = 0.0,
        threads: int = 1,
    ) -> None:
        self.bank = bank
        self.method = method
        self.mode = mode
        self.cval = cval
        self.threads = threads

    def fit(self, X: Any, y: Any = None) -> Self:
        """Check the arguments. There is nothing to learn."""
        check_bank(self.bank)
        self._responses(np.empty((0,) * self.bank.ndim))
        return self

    def transform(self, X: Any) -> np.ndarray:
        """The responses, as float32 (n_voxels, len(bank))."""
        check_bank(self.bank)
        stacked = not is_xarray(X) and getattr(X, "ndim", None) == self.bank.ndim + 1
        images = list(X) if stacked or isinstance(X, list | tuple) else [X]
        if not images:
            raise InputError("X holds no images. Give an array, or a list of one or more.")
        return np.concatenate([self._responses(image) for image in images], axis=1).T

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        return np.array([f"filter{j}" for j in range(len(self.bank))], object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def _responses(self, image: Any) -> np.ndarray:
        responses = convolve(image, **self.get_params(deep=False))
        return np.asarray(responses).reshape(len(self.bank), -1)
