"""Decides from profiles which gain and offset separate an image from the training images.

A change of gain moves the background, the noise and the contrast together. Any one of them alone
also differs between specimens, so a gain is undone only where two of them call for it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from sepdask.models.intensity.profiles import Profile

# Factors by which a measure may lie outside the training images' range, and still match.
_TOLERANCE = {"noise": 1.12, "contrast": 1.2}
_AGREEMENT = math.log(1.2)  # between two estimates of one gain
_MIN_GAIN = math.log(1.08)
_GROSS = 3.0  # a factor at which one measure is enough
_MAX_NOISE_AMPLIFIED = 2.0
_MIN_CLEAR_CONTRAST = 30  # in units of the noise, for objects that cannot be mere specks
_POOLED_TOLERANCE = 3.0
# Measures whose sign inversion flips, with the least that counts. Faint ones must both agree.
_SKEWS = {"skew": 0.2, "fine_skew": 0.2}
_FAINT_PAIRS = {"skew": 0.05, "fine_skew": 0.05}, {"noise_skew": 0.015, "islands": 0.012}


@dataclass(frozen=True)
class Change:
    """The image is ``gain`` times the training intensities, plus ``offset``."""

    gain: float = 1.0
    offset: float = 0.0

    def rounded(self) -> Change:
        """To more digits than it has, and too few to differ between maths libraries."""
        return Change(float(f"{self.gain:.5g}"), float(f"{self.offset:.6g}"))


@dataclass(frozen=True)
class Comparison:
    """One channel's profile, beside those of the training images.

    If ``is_pooled``, the one profile in ``trained`` stands for images that may differ widely.
    """

    found: Profile
    trained: Sequence[Profile]
    is_pooled: bool = False

    def change(self) -> Change:
        """The change to undo; none if the image matches, or if the evidence is weak."""
        misfits, measures = self.misfits(1.0), self._measures
        if (misfits or self.is_pooled) and (gain := self._step_ratio()):
            rest = replace(self, found=self.found.scaled(1 / gain)).change()
            return Change(gain * rest.gain, gain * rest.offset)
        gain = self.pure_gain() or 1.0
        if abs(math.log(gain)) > _MIN_GAIN and self.misfits(gain) <= misfits - 2:
            return Change(gain)
        if not self._overlaps(1.0) or self._is_shifted():
            return self._with_offset(self._gain_beside_offset())
        gains = [self._ratio(name) for name in measures]
        if len(gains) == 2 and not any(self._fits(name, 1.0) for name in measures):
            if abs(math.log(gains[0] / gains[1])) < _AGREEMENT:
                return self._with_offset(self._spread_gain())
        elif len(gains) == 1 and not self._fits(measures[0], 1.0, _GROSS ** (1 + self.is_pooled)):
            # Noise alone is never amplified, as a clean image of nothing is no dim one.
            is_safe = gains[0] > 1 or measures == ["contrast"]
            return self._with_offset(self._spread_gain()) if is_safe else Change()
        return Change()

    def best_change(self) -> Change:
        """The likeliest change, however small."""
        gain = self.pure_gain() or self._spread_gain()
        return Change(gain, self.found.level - gain * self._typical("level"))

    def is_close_match(self) -> bool:
        """Whether all that can be measured is as in training, and that is more than a level."""
        has_objects = bool(self.found.contrast) == bool(self._values("contrast"))
        return has_objects and not self.is_pooled and not self.misfits(1.0)

    def is_inverted(self) -> bool:
        """Whether structures are dark that in the training images were bright, or the reverse."""
        found = self.found
        if any(
            max(abs(found.level - one.level), abs(found.floor - one.floor)) < _margin(one)
            for one in self.trained
        ):
            return False  # the usual background, so objects merely fill most of the field, or none
        if reversals := self._reversals(_SKEWS):
            return max(reversals) > 1 and sum(reversals) > 0.5
        return any(len(both) == 2 and min(both) > 1 for both in map(self._reversals, _FAINT_PAIRS))

    def misfits(self, gain: float) -> int:
        """How many of level, noise and contrast are unlike training, once ``gain`` is undone."""
        fits = [self._level_fits(gain), *(self._fits(name, gain) for name in self._measures)]
        return fits.count(False)

    def pure_gain(self) -> float | None:
        """The ratio of the backgrounds, if the noise or the contrast has changed by as much."""
        if self.is_pooled and "noise" not in self._measures:
            return None
        gains, weights = [], []
        for one in filter(_has_clear_level, self.trained if _has_clear_level(self.found) else ()):
            gain = math.log(self.found.level / one.level)
            gaps = [abs(log - gain) for log in self._log_ratios(one)]
            if gaps and min(gaps) < _AGREEMENT and max(gaps) < math.log(_GROSS):
                gains.append(gain)
                weights.append(1 / (0.01 + np.mean(np.square(gaps))))
        return math.exp(np.average(gains, weights=weights)) if gains else None

    def _reversals(self, least: dict[str, float]) -> list[float]:
        """For each measure with one clear sign in training: above 1 if it is clearly reversed."""
        reversals = []
        for name, limit in least.items():
            values = np.array([getattr(one, name) for one in self.trained])
            usual = float(np.median(values))
            if abs(usual) > limit and (values * usual > 0).mean() >= 0.9:
                now = getattr(self.found, name) * math.copysign(1, usual)
                reversals.append(-now / max(0.75 * limit, abs(usual) / 4))
        return reversals

    @property
    def _measures(self) -> list[str]:
        """Those of noise and contrast that both sides have."""
        return [name for name in _TOLERANCE if getattr(self.found, name) and self._values(name)]

    def _values(self, name: str) -> list[float]:
        return [value for one in self.trained if (value := getattr(one, name))]

    def _outside(self, name: str, gain: float) -> float:
        """The factor, from 1 up, by which a measure lies outside the training images' range."""
        values, now = self._values(name), getattr(self.found, name) / gain
        return float(max(min(values) / now, now / max(values), 1))

    def _excess(self, gain: float) -> float:
        return math.prod(max(self._outside(name, gain), 1.5) for name in self._measures)

    def _fits(self, name: str, gain: float, tolerance: float = 0.0) -> bool:
        usual = _POOLED_TOLERANCE if self.is_pooled and name == "contrast" else _TOLERANCE[name]
        return self._outside(name, gain) <= max(tolerance, usual)

    def _level_fits(self, gain: float) -> bool:
        if self.is_pooled:
            return self._overlaps(gain)
        ends = [one.level + side * _margin(one) for one in self.trained for side in (-1, 1)]
        return min(ends) <= self.found.level / gain <= max(ends)

    def _overlaps(self, gain: float) -> bool:
        """Whether the background is as in some part of the training images, or the reverse."""
        found = self.found
        low = min(one.low - _margin(one) for one in self.trained)
        high = max(one.high + _margin(one) for one in self.trained)
        return low <= found.level / gain <= high or any(
            found.low <= one.level * gain <= found.high for one in self.trained
        )

    def _is_shifted(self) -> bool:
        """Whether an uneven background has moved as a whole, so is no mere part of a known one."""
        found = self.found
        for one in self.trained:
            width, low, high = one.high - one.low, found.low - one.low, found.high - one.high
            least = max(width / 3, 0.75 * one.noise)
            if width < 1.5 * one.noise or abs(low) < least or abs(low - high) > abs(low) / 4:
                return False
        return not self._level_fits(1.0)

    def _step_ratio(self) -> float | None:
        """The exact gain, if the image was rescaled after it had been quantised."""
        steps = self._values("step")
        if not (self.found.step and len(steps) == len(self.trained)):
            return None
        ratio = self.found.step / float(np.median(steps))
        is_better = self._excess(ratio) <= self._excess(1.0)
        return ratio if is_better and abs(math.log(ratio)) > 0.05 else None

    def _level_gain(self, below: float, above: float) -> float | None:
        """The ratio of the backgrounds, if that of the contrasts is within these factors of it."""
        if not (_has_clear_level(self.found) and self._typical("level") > 0):
            return None
        gain = self._ratio("level")
        return gain if gain / below < self._ratio("contrast") < gain * above else None

    def _gain_beside_offset(self) -> float:
        """The gain of an image whose background is not where it was in training."""
        found, measures = self.found, self._measures
        if "noise" in measures:
            is_same = self._fits("noise", 1.0) or (
                self._fits(measures[-1], 1.0) and self._fits("noise", 1.0, _GROSS)
            )
            return 1.0 if is_same else self._spread_gain()
        if measures and not found.noise and all(one.noise > 2 * found.step for one in self.trained):
            # The noise has sunk below one grey level, as it does when the bit depth is cut.
            if _has_clear_level(found) and 0 < found.level < self._typical("level"):
                return self._ratio("level")
            return self._spread_gain()
        if measures and (gain := self._level_gain(1.3, 1.3)):
            return gain
        return 1.0 if all(self._fits(m, 1.0, _GROSS) for m in measures) else self._spread_gain()

    def _spread_gain(self) -> float:
        """The gain that noise and contrast show, such that an empty field stays empty."""
        found, measures = self.found, self._measures
        is_clear = found.contrast > _MIN_CLEAR_CONTRAST * max(found.noise, found.step)
        if measures == ["contrast"]:
            gain = self._ratio("contrast")
            # A cut in bit depth lowers the background too, which is the surer measure of it.
            by_level = self._level_gain(2 if is_clear else _GROSS**2.5, 2)
            if by_level and by_level < 1 / 2:
                return by_level
            return gain if gain > 1 or is_clear else 1.0
        if len(measures) < 2:
            return self._ratio("noise") if measures else 1.0
        noise, contrast = self._ratio("noise"), self._ratio("contrast")
        gain = contrast if self.is_pooled else math.sqrt(noise * contrast)
        return gain if is_clear else max(gain, noise / _MAX_NOISE_AMPLIFIED)

    def _with_offset(self, gain: float) -> Change:
        # A pool's range of levels is so wide that a gain may land in it by chance.
        if self._level_fits(gain) and (gain == 1 or not self.is_pooled):
            return Change(gain)
        now, then = self.found.level, gain * self._typical("level")
        return Change(gain, 0.0 if math.isclose(now, then) else now - then)

    def _ratio(self, name: str) -> float:
        return float(getattr(self.found, name) / self._typical(name))

    def _typical(self, name: str) -> float:
        """The median over the half of the training images with the nearest signal to noise."""

        def unlikeness(one: Profile) -> float:
            logs = self._log_ratios(one)
            return abs(logs[0] - logs[1]) if len(logs) == 2 else math.inf

        known = [one for one in self.trained if name == "level" or getattr(one, name)]
        limit = sorted(map(unlikeness, known))[(len(known) - 1) // 2]
        return float(np.median([getattr(one, name) for one in known if unlikeness(one) <= limit]))

    def _log_ratios(self, one: Profile) -> list[float]:
        pairs = ((getattr(self.found, name), getattr(one, name)) for name in _TOLERANCE)
        return [math.log(now / then) for now, then in pairs if now and then]


def joint_changes(channels: Sequence[Comparison]) -> list[Change]:
    """Each channel's change. One gain for all is preferred, as it keeps their ratios."""
    changes = [channel.change() for channel in channels]
    gains = [gain for channel in channels if (gain := channel.pure_gain())]
    if len(gains) > 1 and set(changes) != {Change()} and not any(c.offset for c in changes):
        gain = math.prod(gains) ** (1 / len(gains))
        pairs = zip(channels, changes, strict=True)
        if all(channel.misfits(gain) <= channel.misfits(own.gain) for channel, own in pairs):
            return [Change(gain)] * len(channels)
    return changes


def _margin(profile: Profile) -> float:
    """How far the background may move without consequence."""
    return max(profile.contrast / 20, profile.noise / 4, profile.step)


def _has_clear_level(profile: Profile) -> bool:
    return profile.level > 2 * max(profile.noise, profile.step, profile.contrast / 100)
