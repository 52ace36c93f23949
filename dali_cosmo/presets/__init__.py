"""Makes a `Spec` from another loader's configuration. See docs/migrating.md."""

from dali_cosmo.presets._cosmoflow import cosmoflow
from dali_cosmo.presets._deepgalaxy import deepgalaxy
from dali_cosmo.presets._lightcones import lightcones
from dali_cosmo.presets._nyx import nyx
from dali_cosmo.presets._well import the_well

__all__ = ["cosmoflow", "deepgalaxy", "lightcones", "nyx", "the_well"]
