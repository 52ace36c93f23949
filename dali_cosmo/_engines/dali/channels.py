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
        # A symmetry exchanges the components of vectors, and each that it moves is a run of its
        # own. So for each symmetry and run, find the number of the run to read in its place.
        run_starts = int64_array([run.cutout_index for run in runs])
        source_channels, _signs = in_order.channels_by_symmetry
        runs_by_symmetry = run_starts.searchsorted(source_channels[:, run_starts])
    cutout = dataclasses.replace(
        field.cutout, axis_order=order, channel_runs=runs, runs_by_symmetry=runs_by_symmetry
    )
    return dataclasses.replace(in_order, cutout=cutout)


def is_copied_in_runs(field: Field) -> bool:
    """Whether copying long runs of bytes is enough to make `with_channels_as_delivered`'s cutout.

    It is not if the host must take interleaved channels apart, or change the fastest axis.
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
    """Choose the order of the cutout's axes, such as "ctxyz".

    The spatial axes stay together, in their stored order. Time follows them if the field's layout
    ends with time, and otherwise comes before them. The channels are first or last.
    """
    cutout = field.cutout
    time = "".join(axis for axis in cutout.axes if axis not in cutout.space)
    last_delivered_axis = field.layout.replace("c", "")[-1]
    is_space_last = last_delivered_axis in cutout.space
    if is_space_last:
        time_and_space = time + cutout.space
    else:
        time_and_space = cutout.space + time
    stays_interleaved = cutout.axis_order.endswith("c") and not is_planar
    if stays_interleaved or len(field.cutout_channels) == 1:
        return time_and_space + "c"
    return "c" + time_and_space


def _find_channel_runs(field: Field) -> tuple[ChannelRun, ...]:
    """Split the delivered channels into runs that one hyperslab can copy under every symmetry.

    So a channel that some symmetry moves is a run of its own.
    """
    stored_channels = field.cutout.channels
    channels_by_symmetry, _signs = field.channels_by_symmetry
    is_moved = (channels_by_symmetry != field.cutout_channels).any(axis=0)
    runs: list[ChannelRun] = []
    for position, cutout_channel in enumerate(field.cutout_channels):
        dataset, channel = stored_channels[cutout_channel]
        # A dataset with two channel axes, such as a tensor, needs a hyperslab for each row.
        begins_row = channel % field.cutout.field_datasets.layouts[dataset].row_length == 0
        continues_run = (
            position > 0
            and stored_channels[field.cutout_channels[position - 1]] == (dataset, channel - 1)
            and not begins_row
            and not is_moved[position - 1]
            and not is_moved[position]
        )
        if continues_run:
            runs[-1] = runs[-1]._replace(channels=range(runs[-1].channels.start, channel + 1))
        else:
            runs.append(ChannelRun(dataset, range(channel, channel + 1), position))
    return tuple(runs)


def shape_by_channel(field: Field, num_cells: int) -> list[int]:
    """The shape [cells, channels] if the cutout has its channels last, or else [channels, cells].

    `num_cells=-1` reshapes a whole sample. `num_cells=1` shapes one number for each channel, so
    that it broadcasts to such a sample.
    """
    if field.cutout.axis_order.endswith("c"):
        return [num_cells, len(field.cutout_channels)]
    return [len(field.cutout_channels), num_cells]
