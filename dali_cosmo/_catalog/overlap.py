"""Fields that need the same stored cells, such as overlapping frames, are read as one."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.field import Channel, Field, Form, Stretch, channel_runs, window_axes_of
from dali_cosmo._spec.entries import joined_axes


def overlapping(fields: Sequence[Field], catalog: Catalog) -> list[list[Field]]:
    """The fields, in sets to be read together."""
    sets: list[list[Field]] = []
    users: dict[Form, set[Field]] = {}
    for field in fields:
        others = {other for form in field.forms for other in users.get(form, ())}
        near = {other for other in others if _overlap(field, other, catalog)}
        met = [each for each in sets if not near.isdisjoint(each)] if near else []
        sets = [each for each in sets if each not in met] if met else sets
        sets.append([*itertools.chain(*met), field])
        for form in field.forms:
            users.setdefault(form, set()).add(field)
    return sets


def _overlap(one: Field, other: Field, catalog: Catalog) -> bool:
    def kind(field: Field) -> object:
        return field.window_dtype, field.geometry.axes, field.is_timed

    # `divide_by_mean` averages over the whole window, so that must hold one field alone.
    if kind(one) != kind(other) or one.divides_by_mean or other.divides_by_mean:
        return False
    if not _channels(one) & _channels(other):
        return False
    # An integer field's values are range-checked as they are read, so read no extra channels.
    if {one.dtype.kind, other.dtype.kind} != {"f"} and _channels(one) != _channels(other):
        return False
    holders = (holder for array in catalog.arrays_of(one) for holder in array.sources or [array])
    # Different frames may still lie in one compressed chunk.
    return bool(set(one.frames) & set(other.frames)) or any(each.filters for each in holders)


def _channels(field: Field) -> set[tuple[Form, int]]:
    return {(field.forms[dataset], channel) for dataset, channel in field.stored_channels}


def union(fields: Sequence[Field]) -> tuple[Field, list[Field]]:
    """One field that reads what all `fields` need, and each of them picking from its window."""
    if len(fields) == 1:
        return fields[0], list(fields)
    arrays = {form: field.arrays[:, at] for field in fields for at, form in enumerate(field.forms)}
    forms, numbers = tuple(arrays), {form: number for number, form in enumerate(arrays)}
    channels = [
        [(numbers[field.forms[dataset]], channel) for dataset, channel in field.stored_channels]
        for field in fields
    ]
    axes = joined_axes([field.stored_axes for field in fields])
    in_window = functools.partial(
        dataclasses.replace, stored_axes=axes, window_axes=window_axes_of(axes, fields[0].geometry)
    )
    runs = channel_runs(set(itertools.chain(*channels)), forms)
    whole = in_window(fields[0], arrays=np.stack(list(arrays.values()), 1), forms=forms, runs=runs)
    places = {channel: place for place, channel in enumerate(whole.stored_channels)}
    members = [
        in_window(field, picks=tuple(places[own[at]] for at in field.picks))
        for field, own in zip(fields, channels, strict=True)
    ]
    return dataclasses.replace(whole, stretches=_stretches(whole, fields, channels)), members


def _stretches(
    whole: Field, fields: Sequence[Field], channels: Sequence[list[Channel]]
) -> tuple[Stretch, ...]:
    """Cut the frames into stretches, so that a field needs all of a stretch or none of it."""
    users: dict[int, list[int]] = {}
    for number, field in enumerate(fields):
        for frame in field.frames:
            users.setdefault(frame, []).append(number)
    stretches: list[Stretch] = []
    for place, frame in enumerate(sorted(users)):
        last = stretches[-1].frames if stretches else range(0)
        is_in_step = len(last) == 1 or (last and frame == last[-1] + last.step)
        if is_in_step and users[last[0]] == users[frame]:
            frames = range(last.start, frame + 1, frame - last[-1])
            stretches[-1] = stretches[-1]._replace(frames=frames)
            continue
        needed = {channel for number in users[frame] for channel in channels[number]}
        unused = (
            number
            for number, run in enumerate(whole.runs)
            if not any((run.dataset, channel) in needed for channel in run.channels)
        )
        stretches.append(Stretch(range(frame, frame + 1), place, frozenset(unused)))
    return tuple(stretches)
