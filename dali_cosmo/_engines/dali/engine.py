"""The "dali" engine. A field that DALI's operators cannot take is left to the fused one."""

from collections.abc import Mapping, Sequence
from typing import Any

from dali_cosmo._arrays import Slot
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.field import Field
from dali_cosmo._catalog.overflow import safe_range
from dali_cosmo._catalog.overlap import overlapping
from dali_cosmo._engines.copying import CopyingWriter
from dali_cosmo._engines.dali.operators import OperatorField
from dali_cosmo._engines.engine import Arrays, Engine, Task, Writer
from dali_cosmo._engines.fused.recipes import to_copy, to_finish
from dali_cosmo._engines.fused.writer import FinishingWriter
from dali_cosmo._errors import log
from dali_cosmo._plan.plan import Draws
from dali_cosmo._read.cutouts import CutoutReader
from dali_cosmo._read.reader import Reader


class DaliEngine(Engine):
    name, needs_dali = "dali", True

    def __init__(self, fields: Sequence[Field], task: Task) -> None:
        super().__init__(fields, task)
        self._operators: dict[str, OperatorField] = {}
        for field in fields:
            each = OperatorField(field if task.is_training else field.unturned())
            if obstacle := each.obstacle(task.batch_size, task.is_on_gpu):
                log.warning("The fused engine takes %s, since DALI's %s.", field.name, obstacle)
            else:
                self._operators[field.name] = each
                self.slots += each.slots

    def writers(self, catalog: Catalog, reader: Reader) -> list[Writer]:
        own = self._operators
        read = [own[field.name].read if field.name in own else field for field in self.fields]
        return [self._writer(fields, catalog, reader) for fields in overlapping(read, catalog)]

    def steer(self, arrays: Arrays, draws: Draws) -> None:
        for each in self._operators.values():
            each.steer(arrays, draws)

    def finish(self, inputs: Mapping[str, Any], on_host: Mapping[str, Any]) -> dict[str, Any]:
        return {name: each.graph(inputs, on_host) for name, each in self._operators.items()}

    def _writer(self, fields: Sequence[Field], catalog: Catalog, reader: Reader) -> Writer:
        own, first, rows = self._operators, fields[0], self.task.batch_size
        is_alone = first.name in own and not fields[1:]
        if is_alone and own[first.name].is_copied_in_runs and not safe_range(first):
            cutout = own[first.name].copied
            slot = Slot(first.name, cutout.shape, cutout.dtype)
            return CopyingWriter(slot, CutoutReader(cutout, catalog, reader, rows))
        recipes = [
            to_copy(field, own[field.name].copied.order) if field.name in own else to_finish(field)
            for field in fields
        ]
        return FinishingWriter(recipes, catalog, reader, rows)
