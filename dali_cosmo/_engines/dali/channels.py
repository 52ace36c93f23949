"""Lays out the cutout that DALI's operators take: just the delivered channels, in their order.

The host can put whole channels in any order at no cost while it copies them. That includes the
exchange of a vector's components under a symmetry, so the operators never move a channel.
"""

import dataclasses

from dali_cosmo._arrays import int64_array
from dali_cosmo._catalog.fields.cutout import ChannelRun
from dali_cosmo._catalog.fields.field import Field


def with_channels_as_delivered(field: Field, is_planar: bool = False) -> Field:
    """The same field, with a cutout that has just the delivered channels, in their order.

    The cutout's channel axis is its first if `is_planar`, and otherwise stays last if it was.
    """
    order = _choose_axis_order(field, is_planar)
    runs = _find_channel_runs(field)
    in_order = dataclasses.replace(field, cutout_channels=tuple(range(len(field.cutout_channels))))
    runs_by_symmetry = None
    if field.components:
        # For each symmetry and run: the run whose first channel the symmetry puts there.
        run_starts = int64_array([run.cutout_index for run in runs])
        picks, _ = in_order.channels_by_symmetry
        runs_by_symmetry = run_starts.searchsorted(picks[:, run_starts])
    cutout = dataclasses.replace(
        field.cutout, axis_order=order, channel_runs=runs, runs_by_symmetry=runs_by_symmetry
    )
    return dataclasses.replace(in_order, cutout=cutout)


def is_copied_in_runs(field: Field) -> bool:
    """Whether the host can lay the cutout out so by copying long runs of bytes.

    It cannot if it must take interleaved channels apart, or change the fastest axis.
    """
    stored = field.cutout
    copied = with_channels_as_delivered(field).cutout
    is_interleaved = stored.field_datasets.axes.endswith("c")
    rearranges_channels = (
        len(copied.channel_runs) > len(stored.channel_runs) or len(copied.dataset_numbers) > 1
    )
    if is_interleaved and rearranges_channels:
        return False
    return copied.fastest_axis == stored.fastest_axis


def _choose_axis_order(field: Field, is_planar: bool) -> str:
    """The spatial axes side by side as stored, time on the side where the layout has it, and c."""
    cutout = field.cutout
    time = "".join(axis for axis in cutout.axes if axis not in cutout.space)
    last_delivered_axis = field.layout.replace("c", "")[-1]
    is_space_last = last_delivered_axis in cutout.space
    cells = time + cutout.space if is_space_last else cutout.space + time
    stays_interleaved = cutout.axis_order.endswith("c") and not is_planar
    if stays_interleaved or len(field.cutout_channels) == 1:
        return cells + "c"
    return "c" + cells


def _find_channel_runs(field: Field) -> tuple[ChannelRun, ...]:
    """Split the delivered channels into runs that one hyperslab can copy under every symmetry.

    So a channel that some symmetry moves is a run of its own.
    """
    stored_channels = field.cutout.channels
    picks_by_symmetry, _ = field.channels_by_symmetry
    is_moved = (picks_by_symmetry != field.cutout_channels).any(axis=0)
    runs: list[ChannelRun] = []
    for place, pick in enumerate(field.cutout_channels):
        dataset, channel = stored_channels[pick]
        # A dataset with two channel axes, such as a tensor, needs a hyperslab for each row.
        begins_row = channel % field.cutout.field_datasets.layouts[dataset].row_length == 0
        continues_run = (
            place > 0
            and stored_channels[field.cutout_channels[place - 1]] == (dataset, channel - 1)
            and not begins_row
            and not is_moved[place - 1]
            and not is_moved[place]
        )
        if continues_run:
            runs[-1] = runs[-1]._replace(channels=range(runs[-1].channels.start, channel + 1))
        else:
            runs.append(ChannelRun(dataset, range(channel, channel + 1), place))
    return tuple(runs)


def shape_by_channel(field: Field, cells: int) -> list[int]:
    """The 2-D shape of so many cells of each channel, with the channels where the cutout has them.

    With -1 it is that of a sample, and with 1 that of a number for each channel to broadcast to it.
    """
    if field.cutout.axis_order.endswith("c"):
        return [cells, len(field.cutout_channels)]
    return [len(field.cutout_channels), cells]
