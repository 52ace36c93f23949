"""Crops, flips and transposes in one pass, bit for bit: `warp_affine` with nearest neighbours.

DALI's own operators for these will not do. Its `flip` takes a GPU launch for each sample, and on a
GPU its `transpose` writes nothing for a batch of over 64 small samples.

`warp_affine` takes a sequence of 2-D or 3-D images of a few number types. So a sample is given to
it as (planes, *space, words per cell), where the words are integers that hold the values' bits.
A plane is one image of that sequence, even if it is 3-D: a channel or a frame, for example.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from nvidia.dali import fn, types

from dali_cosmo._arrays import Array
from dali_cosmo._engines.engine import EngineOptions, Node

_WORD_TYPES = {4: types.INT32, 2: types.INT16, 1: types.UINT8}  # those it copies exactly, by size
_MAX_EXACT_LENGTH = 2**23  # up to here, float32 holds the centre of every cell
_MAX_VALUES_PER_PLANE = 2**31 - 1

# How DALI launches its GPU kernels. A batch's thread blocks all lie on one axis of the CUDA grid.
_MAX_THREAD_BLOCKS = 65_535  # CUDA's limit on a grid's second and third axes
_WARP_DEPTH_PER_THREAD_BLOCK = 4
_ARITHMETIC_VALUES_PER_THREAD_BLOCK = 65_536


def make_warp_matrix(
    input_axes: Sequence[int], signs: Sequence[int], output_shape: Sequence[int]
) -> Array:
    """The matrix with which output axis `a` is input axis `input_axes[a]`, times `signs[a]`.

    It maps a position in the output to one in the input, and its last column is the translation.
    The arguments count axes from the slowest, but the matrix counts them from the fastest.
    An output that is smaller than the input is a crop at its origin. To move the crop, add its
    corner to the translation.
    """
    num_axes = len(input_axes)
    rank = max(2, num_axes)  # a 1-D sample is an image of one row
    matrix = np.eye(rank, rank + 1, dtype=np.float32)
    for output_axis, input_axis in enumerate(input_axes):
        row = matrix[num_axes - 1 - input_axis]
        row[:] = 0
        row[num_axes - 1 - output_axis] = signs[output_axis]
        if signs[output_axis] < 0:
            row[-1] = output_shape[output_axis]  # not less 1: cell i has its centre at i + 0.5
    return matrix


class Warp(NamedTuple):
    """The shapes of one `warp_affine`. A sample's planes, such as its channels, all warp alike."""

    num_planes: int
    input_shape: Sequence[int]  # on the one to three spatial axes
    values_per_cell: int
    output_shape: Sequence[int]

    @property
    def can_address_all_cells(self) -> bool:
        values_per_plane = math.prod(self.input_shape) * self.values_per_cell
        longest = max(self.input_shape)
        return longest <= _MAX_EXACT_LENGTH and values_per_plane <= _MAX_VALUES_PER_PLANE

    @property
    def thread_blocks(self) -> int:
        """The thread blocks that DALI gives one sample on the third axis of the CUDA grid."""
        if len(self.output_shape) < 3:
            return self.num_planes
        blocks_in_depth = math.ceil(self.output_shape[0] / _WARP_DEPTH_PER_THREAD_BLOCK)
        next_power_of_two = 1 << (blocks_in_depth - 1).bit_length()
        return self.num_planes * next_power_of_two

    def shape_in_words(self, dtype: np.dtype[Any]) -> list[int]:
        """The shape in which the operator takes a sample of this type."""
        words_per_cell = self.values_per_cell * dtype.itemsize // self._word_bytes(dtype)
        return [self.num_planes, *_at_least_2d(self.input_shape), words_per_cell]

    def apply(
        self, node: Node, dtype: np.dtype[Any], matrix: Any, shape_in_words: Node | None = None
    ) -> Node:
        """Warp each sample, and return it flat. `matrix` is a node, or a list for all samples.

        `shape_in_words` gives each sample's own, where they differ.
        """
        if shape_in_words is None:
            shape_in_words = self.shape_in_words(dtype)
        words = fn.reinterpret(
            node,
            dtype=_WORD_TYPES[self._word_bytes(dtype)],
            shape=shape_in_words,
            layout="FDHWC" if len(self.output_shape) == 3 else "FHWC",
        )
        size = _at_least_2d(self.output_shape)
        warped = fn.warp_affine(words, matrix=matrix, size=size, interp_type=types.INTERP_NN)
        return fn.reinterpret(warped, dtype=types.to_dali_type(dtype), shape=[-1])

    def _word_bytes(self, dtype: np.dtype[Any]) -> int:
        """The size of the largest word that divides a cell."""
        return math.gcd(self.values_per_cell * dtype.itemsize, max(_WORD_TYPES))


def _at_least_2d(shape: Sequence[int]) -> list[int]:
    if len(shape) == 1:
        return [1, *shape]
    return list(shape)


class Transposition(NamedTuple):
    """Reorders three axes as `np.transpose` does, alike in all planes and samples."""

    num_planes: int
    input_shape: Sequence[int]
    order: Sequence[int]

    @property
    def warp(self) -> Warp:
        output_shape = [self.input_shape[axis] for axis in self.order]
        return Warp(self.num_planes, self.input_shape, values_per_cell=1, output_shape=output_shape)

    def apply(self, node: Node, dtype: np.dtype[Any]) -> Node:
        """Transpose each sample, and return it flat."""
        warp = self.warp
        matrix = make_warp_matrix(self.order, signs=(1, 1, 1), output_shape=warp.output_shape)
        return warp.apply(node, dtype, matrix.ravel().tolist())


def explain_if_too_large(
    warps: Sequence[Warp], arithmetic_values: int, options: EngineOptions
) -> str | None:
    """Say why a field is too large for DALI's operators, or return None if it is not.

    `arithmetic_values` is the number of a sample's values that arithmetic operators work on, or 0.
    The text completes the warning "The fused engine takes FIELD, since DALI's ...".
    """
    if not all(warp.can_address_all_cells for warp in warps):
        return "warp_affine cannot address all its cells"
    thread_blocks = [warp.thread_blocks for warp in warps]
    thread_blocks.append(math.ceil(arithmetic_values / _ARITHMETIC_VALUES_PER_THREAD_BLOCK))
    if options.is_on_gpu and options.batch_size * max(thread_blocks) > _MAX_THREAD_BLOCKS:
        return "GPU operators cannot launch so large a batch of it"
    return None
