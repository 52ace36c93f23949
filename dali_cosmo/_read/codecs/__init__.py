"""Kernels that undo the filters of a chunk, trusting no length that the file gives.

registry.py    the codec for each filter's name
chain.py       runs a chunk through its codecs, and says what a codec's kernel must do
builtin.py     the codecs that are written here
libraries.py   the codecs that call C libraries
blosc.py       decodes only a part of a large Blosc chunk
"""
