"""A field's last pass: it scales, moves the channel axis, and converts to the delivered type.

`crop_mirror_normalize` does all three at once, for images. So the axes of space and time are
flattened to an image's H and W, and split between the two where the layout has its channels:

    layout      cxyz    xyzc    tcxyz
    as image    CHW     HWC     HCW, with H = t and W = xyz
"""

import math
from typing import Any

import numpy as np
from nvidia.dali import fn, types

from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._engines.dali.arithmetic import cast
from dali_cosmo._engines.dali.steps import Scaling
from dali_cosmo._engines.dali.warp import Transposition
from dali_cosmo._engines.engine import Node

# The types that `crop_mirror_normalize` takes, and those that it delivers.
_INPUT_TYPES = ("uint8", "int16", "uint16", "int32", "float16", "float32")
_OUTPUT_TYPES = ("float16", "float32")
_RGB_CHANNELS = 3


class LastPass:
    """The last pass of one field.

    `field` comes from `with_channels_as_delivered`, so its cutout (the array that the host sends)
    always has the channels first or last.
    """

    def __init__(self, field: Field) -> None:
        self._delivered_dtype = field.dtype
        cells = field.sizes(field.layout.replace("c", ""))
        channel_position = max(0, field.layout.find("c"))  # no channel axis counts as first
        num_height_axes = len(cells) - 1
        if channel_position == 0:
            self._output_layout = "CHW"
        elif channel_position == len(cells):
            self._output_layout = "HWC"
        else:
            self._output_layout = "HCW"
            num_height_axes = channel_position
        lengths = {
            "C": len(field.cutout_channels),
            "H": math.prod(cells[:num_height_axes]),
            "W": math.prod(cells[num_height_axes:]),
        }
        self._input_layout = "HWC" if field.cutout.axis_order.endswith("c") else "CHW"
        self._input_shape = [lengths[axis] for axis in self._input_layout]

        self._moves_channels = self._input_layout != self._output_layout and lengths["C"] > 1
        # This moves the channels of the types that `crop_mirror_normalize` cannot deliver.
        self.transposition: Transposition | None = None
        if self._moves_channels and field.dtype.name not in _OUTPUT_TYPES:
            order = [self._input_layout.index(axis) for axis in self._output_layout]
            # The whole sample is one "plane", with the three axes of the image.
            self.transposition = Transposition(1, self._input_shape, order)

    @property
    def scales_for_free(self) -> bool:
        """Whether `crop_mirror_normalize` runs even with nothing to scale."""
        return self._moves_channels and self.transposition is None

    def apply(self, node: Node, dtype: np.dtype[Any], scaling: Scaling | None) -> Node:
        """Add the operators that are needed, if any, for a node whose type is `dtype`.

        Only fields that are delivered as float16 or float32 have a `scaling`, so it never comes
        with a transposition. The caller reshapes the result to the field's shape.
        """
        if self.transposition:
            node = self.transposition.apply(node, dtype)
        elif scaling or self._moves_channels:
            return self._normalize(node, dtype, scaling)
        return cast(node, dtype, self._delivered_dtype)

    def _normalize(self, node: Node, dtype: np.dtype[Any], scaling: Scaling | None) -> Node:
        if dtype.name not in _INPUT_TYPES or self._would_work_in_float16(dtype):
            node = cast(node, dtype, np.dtype(np.float32))
        scaling_arguments = scaling._asdict() if scaling else {}
        return fn.crop_mirror_normalize(
            fn.reshape(node, shape=self._input_shape, layout=self._input_layout),
            output_layout=self._output_layout,
            dtype=types.to_dali_type(self._delivered_dtype),
            **scaling_arguments,
        )

    def _would_work_in_float16(self, dtype: np.dtype[Any]) -> bool:
        """On a GPU, DALI computes in float16 for uint8 with 3 channels last, and loses digits."""
        is_rgb = self._output_layout == "HWC" and self._input_shape[-1] == _RGB_CHANNELS
        return is_rgb and dtype == np.uint8 and self._delivered_dtype == np.float16
