"""The "dali" engine: the threads copy cutouts in their stored type, and DALI's operators go on.

The host and the link to a GPU are slower than the GPU's memory, so the host does the least it can.
A field then takes these operators, less those that it does not need:

    transfer_buffers.py     take the field out of stored bytes that are sent once for several
    warp.py                 crop, flip and transpose
    unpacking.py            turn packed integers into their values
    steps.py                normalise, with a lookup table or with `arithmetic.py`
    last_pass.py            scale, move the channel axis, and convert to the delivered type

`operators.py` puts a field's operators together, and `engine.py` decides what the host sends.
"""
