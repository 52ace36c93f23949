"""Per-channel statistics that are measured part by part, and merged without losing digits."""

from typing import NamedTuple

import numpy as np

from dali_cosmo._arrays import Array


class Moments(NamedTuple):
    """The count, mean, spread and range of finite values. Each array has an entry per channel."""

    finite_count: Array
    non_finite_count: Array  # NaN and infinity, which the other statistics leave out
    mean: Array
    squared_deviations: Array  # their sum, about the mean
    minimum: Array
    maximum: Array

    @classmethod
    def measure(cls, values: Array) -> "Moments":
        """Measure an array that has a row per channel."""
        is_finite = np.isfinite(values)
        finite_count = is_finite.sum(axis=1)
        mask = True if is_finite.all() else is_finite  # NumPy reduces faster without a mask
        mean = values.sum(axis=1, where=mask) / finite_count.clip(min=1)
        with np.errstate(all="ignore"):
            squared_deviations = np.square(values - mean[:, None]).sum(axis=1, where=mask)
        return cls(
            finite_count=finite_count,
            non_finite_count=values.shape[1] - finite_count,
            mean=mean,
            squared_deviations=squared_deviations,
            minimum=values.min(axis=1, where=mask, initial=np.inf),
            maximum=values.max(axis=1, where=mask, initial=-np.inf),
        )

    def merged_with(self, other: "Moments | None") -> "Moments":
        """The statistics of both sets of values together, by the pairwise update of Chan et al."""
        if other is None:
            return self
        finite_count = self.finite_count + other.finite_count
        other_share = other.finite_count / finite_count.clip(min=1)
        mean_difference = other.mean - self.mean
        between_sets = mean_difference**2 * self.finite_count * other_share
        return Moments(
            finite_count=finite_count,
            non_finite_count=self.non_finite_count + other.non_finite_count,
            mean=self.mean + mean_difference * other_share,
            squared_deviations=self.squared_deviations + other.squared_deviations + between_sets,
            minimum=np.minimum(self.minimum, other.minimum),
            maximum=np.maximum(self.maximum, other.maximum),
        )

    @property
    def std(self) -> Array:
        """The standard deviation.

        It is exactly 0 for a constant, whose deviations are only the mean's rounding error.
        """
        variance = self.squared_deviations / self.finite_count.clip(min=1)
        return np.where(self.minimum == self.maximum, 0, np.sqrt(variance))

    @property
    def largest_magnitude(self) -> Array:
        """The largest absolute value."""
        return np.asarray(np.maximum(self.maximum, -self.minimum))
