"""The settings of `denoise`, and the estimation of each channel's noise and dictionary."""

from __future__ import annotations

import base64
import hashlib
import math
import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from distributed import Client

from sepdask.engine.estimates import Estimates
from sepdask.engine.planning.layout import ShapeLike, parse_shape
from sepdask.errors import InputError
from sepdask.filters.archive import Archive
from sepdask.filters.banks import SeparableBank, bank_to_archive
from sepdask.geometry import Shape
from sepdask.io.image.image import Image
from sepdask.jobs.denoise.noise_choice import check_dtype, check_offset, choose_noise
from sepdask.jobs.denoise.spec import Denoise
from sepdask.kernels.separable.program import NUMERICS_VERSION
from sepdask.learn.dictionary.atoms import default_size, first_dictionary
from sepdask.learn.dictionary.learning import fit_dictionary
from sepdask.learn.noise import NoiseSample
from sepdask.models.denoising.denoiser import DENOISING_VERSION, Denoiser
from sepdask.models.denoising.dictionaries import dictionary_from_archive
from sepdask.models.denoising.noise import GaussianNoise, Noise, PhotonNoise
from sepdask.models.denoising.patch_coding import Atoms
from sepdask.models.loading import load

_STRIDES = {2: 1, 3: 2}
_MIN_VOXELS_TO_LEARN = 64 * 64  # with fewer, the atoms fit the noise, and cosines do better


@dataclass(frozen=True)
class Settings:
    """The checked settings of `denoise`.

    ``given`` is each channel's noise, unless that is to be estimated.
    ``dtype`` is the result's type if the user chose one. ``refine`` is None for an output of a
    version that had no such setting, and did not refine.
    """

    noise: str
    given: tuple[Noise, ...] | None
    atoms: Atoms | None
    method: str | None
    size: Shape
    stride: Shape
    seed: int
    dtype: np.dtype | None
    refine: bool | None

    @classmethod
    def parse(cls, source: Image, spec: Denoise) -> Settings:
        """Check the user's settings against the image."""
        given = _given_noise(source, spec.noise, spec.sigma, spec.gain, spec.offset)
        noise = spec.noise if given is None else "poisson" if spec.sigma is None else "gaussian"
        if spec.dictionary is None:
            atoms, method = None, spec.method or "ksvd"
            size = default_size([source.spatial_shape])
        elif spec.method is not None:
            raise InputError("method says how to learn a dictionary, but one was given. Drop one.")
        else:
            atoms, method = _given_atoms(spec.dictionary, source), None
            size = tuple(atoms.size)
        stride, dtype = _stride(spec.stride, size, source), _given_dtype(spec.dtype, source)
        return cls(noise, given, atoms, method, size, stride, spec.seed, dtype, spec.refine)

    def continuing(self, job: dict[str, Any]) -> Settings:
        """Return these settings with the defaults of the version that recorded ``job``."""
        if job.get("kind") != "denoise" or "refine" in job:
            return self
        return replace(self, refine=None, noise="gaussian" if self.noise == "auto" else self.noise)

    def fingerprint(self) -> dict[str, Any]:
        return {
            "noise": self.noise,
            "noise levels": None if self.given is None else list(map(asdict, self.given)),
            "dictionary": None if self.atoms is None else _digest(self.atoms),
            "method": self.method,
            "seed": self.seed if self.atoms is None else None,
            "stride": list(self.stride),
            **({} if self.refine is None else {"refine": self.refine}),
            "numerics": [NUMERICS_VERSION, DENOISING_VERSION],
        }

    def estimate(
        self, source: Image, mask: Image | None, cluster: Callable[[], Client], progress: bool
    ) -> Estimates:
        """Estimate and learn whatever was not given. Only learning calls ``cluster``.

        Each channel gets its ``noise``, and its ``dictionary`` unless that was given.
        """
        # Any channel may be refused, so all are checked before the first is learned from.
        noises = [self._noise(source, mask, channel) for channel in range(source.n_channels)]
        estimates = [self._with_cosines(noise) for noise in noises]
        if source.n_frames * math.prod(source.spatial_shape) < _MIN_VOXELS_TO_LEARN:
            return estimates
        for channel, (noise, found) in enumerate(zip(noises, estimates, strict=True)):
            if self.method is not None and "dictionary" in found:
                learned = fit_dictionary(
                    cluster(),
                    [source],
                    [mask],
                    channels=[channel],
                    method=self.method,
                    sigma=1.0,
                    seed=self.seed,
                    size=self.size,
                    transform=noise.stabilise,
                    progress=progress,
                )
                found["dictionary"] = _to_json(learned.to_archive())
        return estimates

    def placeholders(self, source: Image, mask: Image | None, *, for_timing: bool) -> Estimates:
        """Return stand-in estimates for a plan. The noise affects coding's time, not memory."""
        channels = range(source.n_channels)
        if for_timing:
            return [self._with_cosines(self._noise(source, mask, c)) for c in channels]
        return list(map(self._with_cosines, self.given or [GaussianNoise(1.0)] * len(channels)))

    def denoisers(self, estimates: Estimates) -> tuple[Denoiser, ...]:
        """The denoiser of each channel."""
        made = []
        for found in estimates:
            kind = GaussianNoise if "sigma" in found["noise"] else PhotonNoise
            noise = kind(**found["noise"])
            atoms = None if noise == GaussianNoise(0) else self.atoms
            if "dictionary" in found:
                atoms = dictionary_from_archive(_from_json(found["dictionary"]))
            made.append(Denoiser(noise, atoms, self.stride, bool(self.refine)))
        return tuple(made)

    def _noise(self, source: Image, mask: Image | None, channel: int) -> Noise:
        given = self.given[channel] if self.given else None
        holds_all = self.dtype is None or np.can_cast(source.dtype, self.dtype)
        if isinstance(given, GaussianNoise) and holds_all:
            return given  # nothing to check, so nothing is read
        sample, where = NoiseSample.of(source, mask, channel), f"channel {channel} of {source.name}"
        if given:
            check_offset(given, sample, where)
        noise = given or choose_noise(source, mask, channel, self.noise, sample)
        check_dtype(self.dtype, source, noise, sample, where)
        return noise

    def _with_cosines(self, noise: Noise) -> dict[str, Any]:
        """Return a channel's estimates, with the initial DCT dictionary if it needs one."""
        if self.method is None or noise == GaussianNoise(0):
            return {"noise": asdict(noise)}
        start = first_dictionary(self.method, self.size, None)
        return {"noise": asdict(noise), "dictionary": _to_json(start.to_archive())}


def _given_dtype(dtype: Any, source: Image) -> np.dtype | None:
    try:
        result = source.dtype if dtype is None else np.dtype(dtype).newbyteorder("=")
    except TypeError:
        result = np.dtype(object)
    if result.kind not in "uif" or result.itemsize > 8:
        named = f"{source.name} holds {result}" if dtype is None else f"dtype is {dtype!r}"
        raise InputError(f"{named}, but the result needs a dtype such as 'uint16' or 'float32'.")
    return None if dtype is None else result


def _given_noise(
    source: Image, noise: str, sigma: Any, gain: Any, offset: Any
) -> tuple[Noise, ...] | None:
    has_photons = gain is not None or offset is not None
    if noise == "gaussian" and has_photons:
        raise InputError("gain and offset describe photon noise. Say noise='poisson'.")
    if noise != "poisson" and not has_photons:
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
