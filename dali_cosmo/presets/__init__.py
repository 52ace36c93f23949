"""Turns another loader's configuration into a `Spec`. See docs/migrating.md."""

from dali_cosmo.presets._older_loaders import cosmoflow, deepgalaxy, lightcones, nyx
from dali_cosmo.presets._well import the_well

__all__ = ["cosmoflow", "deepgalaxy", "lightcones", "nyx", "the_well"]
