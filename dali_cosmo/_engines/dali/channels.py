"""The cutout that DALI's operators take. The host puts its channels in order as it copies them."""

import dataclasses

from dali_cosmo._arrays import integers
from dali_cosmo._catalog.fields.cutout import ChannelRun
from dali_cosmo._catalog.fields.field import Field


def with_channels_as_delivered(field: Field, is_planar: bool = False) -> Field:
    """The same field, with a cutout of just the delivered channels, as its first or last axis.

    Any axis outside space goes before or after the spatial ones, as it does in the layout.
    """
    cutout, runs = field.cutout, _runs(field)
    others = "".join(name for name in cutout.axes if name not in cutout.space)
    is_space_last = field.layout.replace("c", "")[-1] in cutout.space
    cells = others + cutout.space if is_space_last else cutout.space + others
    is_last = (cutout.order.endswith("c") and not is_planar) or len(field.picks) == 1
    order = cells + "c" if is_last else "c" + cells
    field = dataclasses.replace(field, picks=tuple(range(len(field.picks))))
    places = integers([run.place for run in runs])
    turned = (
        places.searchsorted(field.channels_by_symmetry[0][:, places]) if field.components else None
    )
    cutout = dataclasses.replace(cutout, order=order, runs=runs, runs_by_symmetry=turned)
    return dataclasses.replace(field, cutout=cutout)


def is_copied_in_runs(field: Field) -> bool:
    """Whether the host can put the channels in order without taking stored cells apart."""
    stored, copied = field.cutout, with_channels_as_delivered(field).cutout
    is_sorted = len(copied.runs) > len(stored.runs) or len(copied.datasets) > 1
    sorts_cells = stored.stored.axes.endswith("c") and is_sorted
    return not sorts_cells and copied.fastest_axis == stored.fastest_axis


def _runs(field: Field) -> tuple[ChannelRun, ...]:
    """A channel that some symmetry moves is a run of its own."""
    stored, moves = field.cutout.channels, (field.channels_by_symmetry[0] != field.picks).any(0)
    runs: list[ChannelRun] = []
    for place, pick in enumerate(field.picks):
        dataset, channel = stored[pick]
        follows = place and stored[field.picks[place - 1]] == (dataset, channel - 1)
        is_same_row = channel % field.cutout.stored.forms[dataset].row_length
        if follows and is_same_row and not moves[place - 1 : place + 1].any():
            runs[-1] = runs[-1]._replace(channels=range(runs[-1].channels.start, channel + 1))
        else:
            runs.append(ChannelRun(dataset, range(channel, channel + 1), place))
    return tuple(runs)
