"""Fields that need the same stored cells, such as overlapping frames, are read as one."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.fields.cutout import Channel, Cutout, Stretch, channel_runs, order_of
from dali_cosmo._catalog.fields.datasets import DatasetLayout, FieldDatasets
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._spec.entries import joined_axes


def overlapping(fields: Sequence[Field], catalog: Catalog) -> list[list[Field]]:
    """The fields, in sets that each share one cutout."""
    sets: list[list[Field]] = []
    users: dict[DatasetLayout, set[Field]] = {}
    for field in fields:
        forms = field.cutout.stored.forms
        others = {other for form in forms for other in users.get(form, ())}
        near = {other for other in others if _overlap(field, other, catalog)}
        met = [each for each in sets if not near.isdisjoint(each)] if near else []
        sets = [each for each in sets if each not in met] if met else sets
        sets.append([*itertools.chain(*met), field])
        for form in forms:
            users.setdefault(form, set()).add(field)
    return [_sharing_a_cutout(each) if each[1:] else each for each in sets]


def _overlap(one: Field, other: Field, catalog: Catalog) -> bool:
    def kind(field: Field) -> object:
        cutout = field.cutout
        return (
            cutout.dtype,
            cutout.value_dtype,
            cutout.bands,
            field.geometry.space,
            cutout.axes.keys(),
        )

    # `divide_by_mean` averages over the whole cutout, so that must hold one field alone.
    if kind(one) != kind(other) or one.divides_by_mean or other.divides_by_mean:
        return False
    if not _channels(one) & _channels(other):
        return False
    # An integer field's values are range-checked as they are read, so read no extra channels.
    if {one.dtype.kind, other.dtype.kind} != {"f"} and _channels(one) != _channels(other):
        return False
    pairs = zip(one.geometry.axes, other.geometry.axes, strict=True)
    shares_cells = all(own == theirs or set(own.taken) & set(theirs.taken) for own, theirs in pairs)
    # Different cells may still lie in one compressed chunk.
    return shares_cells or any(each.filters for each in catalog.leaf_sources_of(one.cutout))


def _channels(field: Field) -> set[tuple[DatasetLayout, int]]:
    forms = field.cutout.stored.forms
    return {(forms[dataset], channel) for dataset, channel in field.cutout.channels}


def _sharing_a_cutout(fields: Sequence[Field]) -> list[Field]:
    """The same fields, each picking from one cutout that holds what they all need."""
    each_stored, first = [field.cutout.stored for field in fields], fields[0].cutout
    arrays = {form: own.arrays[:, at] for own in each_stored for at, form in enumerate(own.forms)}
    numbers = {form: number for number, form in enumerate(arrays)}
    channels = [
        [(numbers[own.forms[dataset]], channel) for dataset, channel in field.cutout.channels]
        for field, own in zip(fields, each_stored, strict=True)
    ]
    axes = joined_axes([own.axes for own in each_stored])
    stored = FieldDatasets(np.stack(list(arrays.values()), 1), tuple(arrays), axes)
    runs = channel_runs(set(itertools.chain(*channels)), stored.forms)
    whole = dataclasses.replace(first, stored=stored, order=order_of(axes, first.axes), runs=runs)
    for name, axis in first.axes.items():  # at most one differs
        if any(field.cutout.axes[name] != axis for field in fields):
            whole = _stretched(whole, name, fields, channels)
    places = {channel: place for place, channel in enumerate(whole.channels)}
    return [
        dataclasses.replace(field, cutout=whole, picks=tuple(places[own[at]] for at in field.picks))
        for field, own in zip(fields, channels, strict=True)
    ]


def _stretched(
    whole: Cutout, name: str, fields: Sequence[Field], channels: Sequence[list[Channel]]
) -> Cutout:
    """Cut an axis into stretches, so that a field needs all of a stretch or none of it."""
    users: dict[int, list[int]] = {}
    for number, field in enumerate(fields):
        for cell in field.cutout.axes[name].taken:
            users.setdefault(cell, []).append(number)
    stretches: list[Stretch] = []
    for place, cell in enumerate(taken := tuple(sorted(users))):
        last = stretches[-1].taken if stretches else range(0)
        is_in_step = len(last) == 1 or (last and cell == last[-1] + last.step)
        if is_in_step and users[last[0]] == users[cell]:
            longer = range(last.start, cell + 1, cell - last[-1])
            stretches[-1] = stretches[-1]._replace(taken=longer)
            continue
        needed = {channel for number in users[cell] for channel in channels[number]}
        unused = (
            number
            for number, run in enumerate(whole.runs)
            if not any((run.dataset, channel) in needed for channel in run.channels)
        )
        stretches.append(Stretch(name, range(cell, cell + 1), place, frozenset(unused)))
    axes = {**whole.axes, name: whole.axes[name]._replace(taken=taken)}
    return dataclasses.replace(whole, axes=axes, stretches=tuple(stretches))
