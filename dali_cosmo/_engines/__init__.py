"""The engines, which turn what is read for a sample (its cutout) into what is delivered.

That is to apply the sample's symmetry, unpack, normalise, and give it its layout and number type.
There are two, which agree exactly on geometry, and on values to the rounding of the delivered type:

    fused/      compiled kernels do it on the reading threads; the default on a CPU
    dali/       the threads only copy, and DALI's operators do it; the default on a GPU

`engine.py` is their interface, and `registry.py` lists them. Both use the other modules here.

A *row* of a batch is one of its samples, and its `Draws` say which sample, crop and symmetry each
row has.
"""
