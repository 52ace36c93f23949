"""The "dali" engine. A field that DALI's operators cannot take is left to the fused one."""

from collections.abc import Mapping, Sequence
from typing import Any

from dali_cosmo._arrays import ArraySpec
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.checks.overflow import limits_as_stored, safe_range
from dali_cosmo._catalog.fields.cutout import Cutout
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._catalog.fields.overlap import overlapping
from dali_cosmo._engines.copying import CopyingWriter
from dali_cosmo._engines.dali.channels import is_copied_in_runs
from dali_cosmo._engines.dali.operators import OperatorField
from dali_cosmo._engines.dali.transfer_buffers import TransferBuffers
from dali_cosmo._engines.dali.warp import launch_obstacle
from dali_cosmo._engines.engine import Arrays, Engine, EngineOptions, Writer
from dali_cosmo._engines.fused.cutting import cut_if_needed
from dali_cosmo._engines.fused.recipes import Recipes, to_copy, to_finish
from dali_cosmo._engines.fused.writer import TransformingWriter
from dali_cosmo._engines.packed import packed_of
from dali_cosmo._errors import log
from dali_cosmo._read.cutouts import CutoutReader
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.plan import Draws


class DaliEngine(Engine):
    name, needs_dali = "dali", True

    def __init__(self, catalog: Catalog, fields: Sequence[Field], task: EngineOptions) -> None:
        fields = [field if task.is_training else field.unturned() for field in fields]
        super().__init__(catalog, fields, task)
        every = {field.name: _operators_for(field, catalog) for field in fields}
        self._obstacles = {
            name: why for name, each in every.items() if (why := each.obstacle(task))
        }
        own = self._operators = {name: every[name] for name in every if name not in self._obstacles}
        self._parcels: list[TransferBuffers] = []
        self._arranged: list[list[Field]] = []  # by the host, from a cutout for each list
        read = [own[field.name].read if field.name in own else field for field in fields]
        for sharing in overlapping(read, catalog):
            if not self._put_in_parcels(sharing):
                self._arranged.append(sharing)
        self.array_specs = [array_spec for each in own.values() for array_spec in each.array_specs]
        self.array_specs += (
            array_spec for each in self._parcels for array_spec in each.steering.array_specs
        )

    def writers(self, reader: Reader) -> list[Writer]:
        for name, obstacle in self._obstacles.items():
            log.warning("The fused engine takes %s, since DALI's %s.", name, obstacle)
        writers = [self._arranging(fields, reader) for fields in self._arranged]
        for parcels in self._parcels:
            writers += (self._sending(each, parcels, reader) for each in parcels.parcels)
        return writers

    def write_arguments(self, arrays: Arrays, draws: Draws) -> None:
        for each in self._operators.values():
            each.write_arguments(arrays, draws)
        for parcels in self._parcels:
            parcels.steering.write(arrays, draws)

    def add_operators(
        self, inputs: Mapping[str, Any], on_host: Mapping[str, Any]
    ) -> dict[str, Any]:
        given: dict[str, Any] = {}
        for parcels in self._parcels:
            given |= parcels.unwrap(inputs, on_host)
        return {
            name: each.graph(given[name] if name in given else inputs[name], inputs, on_host)
            for name, each in self._operators.items()
        }

    @property
    def sent_bytes(self) -> int:
        """Of one sample's fields."""
        own = self._operators
        arranged = (field for fields in self._arranged for field in fields)
        sizes = (
            own[f.name].given.nbytes if f.name in own else f.array_spec.nbytes for f in arranged
        )
        return sum(sizes) + sum(parcels.nbytes for parcels in self._parcels)

    @property
    def working_bytes(self) -> int:
        """The most that one sample's intermediate arrays take on the device."""
        planes = sum(2 * parcels.nbytes for parcels in self._parcels)
        return planes + sum(each.working_bytes for each in self._operators.values())

    def _put_in_parcels(self, fields: Sequence[Field]) -> bool:
        """Do so if that sends fewer bytes, or spares the host its sorting and sends no more."""
        own = [self._operators[each.name] for each in fields if each.name in self._operators]
        is_sorted = not all(is_copied_in_runs(each.read) for each in own)
        is_alike = all(each.given.space == fields[0].cutout.space for each in own)
        if len(own) < len(fields) or not is_alike or not (is_sorted or fields[1:]):
            return False
        parcels, arranged = TransferBuffers(fields), sum(each.given.nbytes for each in own)
        if parcels.nbytes > arranged or (parcels.nbytes == arranged and not is_sorted):
            return False
        planar = [OperatorField(each.delivered, each.packed, is_planar=True) for each in own]
        obstacles = [each.obstacle(self.task) for each in planar]
        if any(obstacles) or launch_obstacle(parcels.warps, 0, self.task):
            return False
        self._operators |= {each.field.name: each for each in planar}
        self._parcels.append(parcels)
        return True

    def _arranging(self, fields: Sequence[Field], reader: Reader) -> Writer:
        first, own = fields[0], self._operators.get(fields[0].name)
        if own and not fields[1:] and is_copied_in_runs(first) and not safe_range(first):
            return self._copying(first.name, own.given, reader)
        recipes = list(map(self._recipes, fields))
        writer = TransformingWriter(recipes, self.catalog, reader, self.task.batch_size)
        return cut_if_needed(writer, first)

    def _recipes(self, field: Field) -> Recipes:
        if own := self._operators.get(field.name):
            return to_copy(field, own.given.order, limits_as_stored(field), [own.field])
        return to_finish(field.before_cut())

    def _sending(self, parcel: Field, parcels: TransferBuffers, reader: Reader) -> Writer:
        if not (limits := parcels.limits_of(parcel)):
            return self._copying(parcel.name, parcel.cutout, reader)
        watched = [self._operators[field.name].field for field in parcels.fields]
        recipes = [to_copy(parcel, parcel.layout, limits, watched)]
        return TransformingWriter(recipes, self.catalog, reader, self.task.batch_size)

    def _copying(self, name: str, cutout: Cutout, reader: Reader) -> Writer:
        cutouts = CutoutReader(cutout, self.catalog, reader, self.task.batch_size)
        return CopyingWriter(ArraySpec(name, cutout.shape, cutout.dtype), cutouts)


def _operators_for(field: Field, catalog: Catalog) -> OperatorField:
    """Values that could overflow are unpacked on the host, which watches them."""
    packed = packed_of(field, catalog)
    return OperatorField(
        field, None if packed and packed.can_overflow(field.before_cut()) else packed
    )
