"""What `denoise` is told, and what it has to find out: each channel's noise and dictionary."""

from __future__ import annotations

import base64
import hashlib
import math
import os
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any

import numpy as np
from distributed import Client

from sepdask.engine.estimates import Estimates
from sepdask.engine.planning.layout import ShapeLike, parse_shape
from sepdask.errors import InputError, SepdaskWarning, one_of, whole_number
from sepdask.filters.archive import Archive
from sepdask.filters.banks import SeparableBank, bank_to_archive
from sepdask.geometry import Shape
from sepdask.io.image.image import Image
from sepdask.kernels.separable.program import NUMERICS_VERSION
from sepdask.learn.dictionary.atoms import default_size, first_dictionary
from sepdask.learn.dictionary.learning import METHODS, fit_dictionary
from sepdask.learn.noise import doubts, estimate_photon_noise, estimate_sigma
from sepdask.models.denoising.denoiser import DENOISING_VERSION, Denoiser
from sepdask.models.denoising.dictionaries import dictionary_from_archive
from sepdask.models.denoising.noise import GaussianNoise, Noise, PhotonNoise
from sepdask.models.denoising.patch_coding import Atoms
from sepdask.models.loading import load

_STRIDES = {2: 1, 3: 2}


@dataclass(frozen=True)
class Settings:
    """``given`` is each channel's noise, unless that is to be estimated."""

    noise: str
    given: tuple[Noise, ...] | None
    atoms: Atoms | None
    method: str | None
    size: Shape
    stride: Shape
    seed: int

    @classmethod
    def parse(
        cls,
        source: Image,
        *,
        noise: str,
        sigma: Any,
        gain: Any,
        offset: Any,
        dictionary: Any,
        method: str | None,
        stride: ShapeLike,
        seed: int,
    ) -> Settings:
        shape = source.spatial_shape
        given = _given_noise(source, noise, sigma, gain, offset)
        if dictionary is None:
            atoms, method = None, one_of("method", "ksvd" if method is None else method, METHODS)
            size = default_size([shape])
        elif method is not None:
            raise InputError("method says how to learn a dictionary, but one was given. Drop one.")
        else:
            atoms = _given_atoms(dictionary, source)
            size = tuple(atoms.size)
        steps = _stride(stride, size, source)
        return cls(noise, given, atoms, method, size, steps, whole_number("seed", seed, minimum=0))

    def fingerprint(self) -> dict[str, Any]:
        return {
            "noise": self.noise,
            "noise levels": None if self.given is None else list(map(asdict, self.given)),
            "dictionary": None if self.atoms is None else _digest(self.atoms),
            "method": self.method,
            "seed": self.seed if self.atoms is None else None,
            "stride": list(self.stride),
            "numerics": [NUMERICS_VERSION, DENOISING_VERSION],
        }

    def find(
        self,
        source: Image,
        mask: Image | None,
        dtype: np.dtype,
        cluster: Callable[[], Client],
        progress: bool,
    ) -> Estimates:
        """Estimate and learn whatever was not given. Only learning calls ``cluster``.

        Each channel gets its ``noise``, and its ``dictionary`` if one was learned.
        """
        estimates: Estimates = []
        for channel in range(source.n_channels):
            noise = self.given[channel] if self.given else self._estimate(source, mask, channel)
            known = {"estimated": not self.given, "whole": dtype.kind != "f"}
            for doubt in doubts(noise, source, mask, channel, **known):
                message = f"In channel {channel} of {source.name}, {doubt}"
                warnings.warn(message, SepdaskWarning, stacklevel=3)
            estimates.append({"noise": asdict(noise)})
            if self.method is None or noise == GaussianNoise(0):
                continue
            is_white = isinstance(noise, GaussianNoise)
            learned = fit_dictionary(
                cluster(),
                [source],
                [mask],
                channels=[channel],
                method=self.method,
                sigma=noise.sigma if isinstance(noise, GaussianNoise) else 1.0,
                seed=self.seed,
                size=self.size,
                transform=None if is_white else noise.stabilise,
                progress=progress,
            )
            estimates[-1]["dictionary"] = _to_json(learned.to_archive())
        return estimates

    def guess(self, source: Image, mask: Image | None, *, for_timing: bool) -> Estimates:
        """Findings to plan with. The noise decides how long coding takes, but not its memory."""
        estimates: Estimates = []
        for channel in range(source.n_channels):
            noise = self.given[channel] if self.given else GaussianNoise(1.0)
            if for_timing and not self.given:
                noise = self._estimate(source, mask, channel)
            estimates.append({"noise": asdict(noise)})
            if self.method is not None and noise != GaussianNoise(0):
                start = first_dictionary(self.method, self.size, None)
                estimates[-1]["dictionary"] = _to_json(start.to_archive())
        return estimates

    def denoisers(self, estimates: Estimates) -> tuple[Denoiser, ...]:
        made = []
        for found in estimates:
            kind = GaussianNoise if "sigma" in found["noise"] else PhotonNoise
            noise = kind(**found["noise"])
            atoms = None if noise == GaussianNoise(0) else self.atoms
            if "dictionary" in found:
                atoms = dictionary_from_archive(_from_json(found["dictionary"]))
            made.append(Denoiser(noise, atoms, self.stride))
        return tuple(made)

    def _estimate(self, source: Image, mask: Image | None, channel: int) -> Noise:
        if self.noise == "poisson" and (photons := estimate_photon_noise(source, mask, channel)):
            return photons
        sigma = estimate_sigma(source, mask, channel)
        where = f"channel {channel} of {source.name}"
        if sigma == 0:
            message = f"No noise was found in {where}, so it is left as it is. If it has some, "
            message += "give gain and offset." if self.noise == "poisson" else "give sigma."
        elif self.noise == "poisson":
            message = (
                f"The noise in {where} does not clearly grow with brightness, so it is taken as "
                f"Gaussian, with sigma {sigma}. Give gain and offset if you know them."
            )
        else:
            return GaussianNoise(sigma)
        warnings.warn(message, SepdaskWarning, stacklevel=4)
        return GaussianNoise(sigma)


def _given_noise(
    source: Image, noise: str, sigma: Any, gain: Any, offset: Any
) -> tuple[Noise, ...] | None:
    if one_of("noise", noise, ("gaussian", "poisson")) == "gaussian":
        if gain is not None or offset is not None:
            raise InputError("gain and offset describe photon noise. Add noise='poisson'.")
        if sigma is None:
            return None
        sigmas = _by_channel(
            "sigma", sigma, source, "at least 0 and below 1e100", lambda v: 0 <= v < 1e100
        )
        return tuple(map(GaussianNoise, sigmas))
    if sigma is not None or (gain is None) != (offset is None):
        raise InputError(
            "Photon noise takes no sigma. Give both gain and offset, or neither to estimate them."
        )
    if gain is None:
        return None
    gains = _by_channel("gain", gain, source, "above 0", lambda value: value > 0)
    offsets = _by_channel("offset", offset, source, "finite", math.isfinite)
    return tuple(map(PhotonNoise, gains, offsets))


def _by_channel(
    name: str, value: Any, source: Image, rule: str, allowed: Callable[[float], bool]
) -> list[float]:
    values = np.atleast_1d(np.asarray(value, object)).tolist()
    numbers = all(isinstance(v, Real) and not isinstance(v, bool) for v in values)
    fitting = numbers and len(values) in (1, source.n_channels)
    if not (fitting and all(math.isfinite(v) and allowed(v) for v in values)):
        raise InputError(
            f"{name} is {value!r}, but must be a number that is {rule}, or one for each channel "
            f"({source.name} has {source.n_channels})."
        )
    return [float(v) for v in values] * (source.n_channels // len(values))


def _given_atoms(dictionary: Any, source: Image) -> Atoms:
    atoms = load(dictionary) if isinstance(dictionary, str | os.PathLike) else dictionary
    if not isinstance(atoms, Atoms):
        raise InputError(
            f"The dictionary given is a {type(atoms).__name__}. Give one from learn_dictionary, "
            "a SeparableBank that approximates its atoms, or the path of either."
        )
    if len(atoms.size) != len(source.spatial_axes):
        raise InputError(
            f"The dictionary's atoms are {len(atoms.size)}D, but {source.name} has the spatial "
            f"axes {source.spatial_axes}. Use another dictionary, or name the axes (axes=, --axes)."
        )
    if isinstance(atoms, SeparableBank) and not atoms.reconstruct().filters.any():
        raise InputError("Every filter of the bank given as a dictionary is zero.")
    return atoms


def _stride(stride: ShapeLike, size: Shape, source: Image) -> Shape:
    steps = parse_shape("stride", stride, source.spatial_axes)
    if steps is None:
        return tuple(min(_STRIDES[len(size)], n) for n in size)
    if any(
        step > n < length for step, n, length in zip(steps, size, source.spatial_shape, strict=True)
    ):
        raise InputError(
            f"stride is {steps}, which would leave gaps between patches of {size}. "
            "Give one that is no larger than they are."
        )
    return steps


def _digest(atoms: Atoms) -> str:
    archive = bank_to_archive(atoms) if isinstance(atoms, SeparableBank) else atoms.to_archive()
    return hashlib.sha256(archive.to_bytes()).hexdigest()


def _to_json(archive: Archive) -> dict[str, Any]:
    arrays = {
        name: {
            "shape": array.shape,
            "base64": base64.b64encode(array.astype("<f4").tobytes()).decode(),
        }
        for name, array in archive.arrays.items()
    }
    return {"kind": archive.kind, "fields": dict(archive.meta), "arrays": arrays}


def _from_json(stored: dict[str, Any]) -> Archive:
    arrays = {
        name: np.frombuffer(base64.b64decode(array["base64"]), "<f4").reshape(array["shape"])
        for name, array in stored["arrays"].items()
    }
    return Archive(stored["kind"], stored["fields"], arrays)
