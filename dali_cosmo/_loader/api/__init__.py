"""The public classes, and the configuration that their options give.

base_loader.py      `BaseLoader`, the part of a loader that is the same for every framework
mix.py              `Mix`, which interleaves several loaders
samples.py          `Samples`, which reads single samples as NumPy arrays

options.py          checks the keywords that a loader is given
config.py           makes a `LoaderConfig` of the options and the spec
plan_inputs.py      makes the config's plan: which samples are in which batch
without_64_bits.py  keeps 64-bit numbers out of the outputs, for JAX

stitch.py           `loader.stitch`, which joins evaluation's tiles again
memmap_writes.py    lets several nodes stitch into one file
"""
