"""The "dali" engine, which decides what the host sends to DALI for each field.

A field goes one of three ways:

- Its cutout is sent in an array of its own, with the delivered channels in order. This is usual.
- It is sent in transfer buffers, if that is fewer bytes or less work for the host. These hold the
  stored bytes once for all fields that share them, and DALI takes each field out.
- The fused engine's kernels transform it on the host, if DALI's operators cannot.

The operators cannot report a value that overflows. So where one could, the host copies with the
fused engine's kernels, which compare each stored value with a safe range on the way.

`FieldOperators` explains `field_as_read`, `input_cutout`, `field` and `delivered_field`.
"""

from collections.abc import Sequence

from dali_cosmo._arrays import ArraySpec
from dali_cosmo._catalog.catalog import Catalog
from dali_cosmo._catalog.checks.overflow import compute_safe_range, compute_stored_limits
from dali_cosmo._catalog.fields.cutout import Cutout
from dali_cosmo._catalog.fields.field import Field
from dali_cosmo._catalog.fields.overlap import share_cutouts
from dali_cosmo._engines.copying import CopyingWriter
from dali_cosmo._engines.dali.channels import is_copied_in_runs
from dali_cosmo._engines.dali.operators import FieldOperators
from dali_cosmo._engines.dali.transfer_buffers import TransferBuffers
from dali_cosmo._engines.dali.warp import explain_if_too_large
from dali_cosmo._engines.engine import Arrays, Engine, EngineOptions, Node, Nodes, Writer
from dali_cosmo._engines.fused.recipes import (
    FieldRecipes,
    make_copy_recipes,
    make_transform_recipes,
)
from dali_cosmo._engines.fused.writer import TransformingWriter
from dali_cosmo._engines.packed import make_packing_table
from dali_cosmo._engines.slabs import cut_slab_if_needed
from dali_cosmo._engines.swapped import read_swapped_if_possible
from dali_cosmo._errors import log
from dali_cosmo._read.reader import Reader
from dali_cosmo._sampling.plan import Draws


class DaliEngine(Engine):
    """Has the host only copy, and DALI's operators do the rest. The default on a GPU."""

    name = "dali"
    needs_dali = True

    def __init__(self, catalog: Catalog, fields: Sequence[Field], options: EngineOptions) -> None:
        if not options.applies_symmetries:  # which spares the pass for one
            fields = [field.without_symmetries() for field in fields]
        super().__init__(catalog, fields, options)

        # By the field's name: its operators, or else why it falls back to the fused engine.
        self._operators: dict[str, FieldOperators] = {}
        self._fallback_reasons: dict[str, str] = {}
        fields_as_read = []
        for field in fields:
            operators = _plan_operators(field, catalog)
            reason = operators.explain_if_unsupported(options)
            if reason:
                self._fallback_reasons[field.name] = reason
                fields_as_read.append(field)
            else:
                self._operators[field.name] = operators
                fields_as_read.append(operators.field_as_read)

        # Fields that share a cutout all go in transfer buffers, or each in an array of its own.
        self._transfers: list[TransferBuffers] = []
        self._field_sets_with_own_arrays: list[list[Field]] = []
        for field_set in share_cutouts(fields_as_read, catalog):
            if not self._try_transfer_buffers(field_set):
                self._field_sets_with_own_arrays.append(field_set)

        for operators in self._operators.values():
            self.argument_specs += operators.array_specs
        for transfer in self._transfers:
            self.argument_specs += transfer.arguments.array_specs

    def make_writers(self, reader: Reader) -> list[Writer]:
        """Make a writer for each set of fields with arrays of their own, and for each buffer."""
        for name, reason in self._fallback_reasons.items():
            log.warning("The fused engine takes %s, since DALI's %s.", name, reason)
        writers = []
        for fields in self._field_sets_with_own_arrays:
            writers.append(self._make_field_writer(fields, reader))
        for transfer in self._transfers:
            for buffer in transfer.buffers:
                writers.append(self._make_buffer_writer(buffer, transfer, reader))
        return writers

    def write_arguments(self, arrays: Arrays, draws: Draws) -> None:
        for operators in self._operators.values():
            operators.write_arguments(arrays, draws)
        for transfer in self._transfers:
            transfer.arguments.write(arrays, draws)

    def add_operators(self, inputs: Nodes, on_host: Nodes) -> dict[str, Node]:
        extracted: dict[str, Node] = {}
        for transfer in self._transfers:
            extracted |= transfer.extract_fields(inputs, on_host)
        nodes = {}
        for name, operators in self._operators.items():
            cutout_node = extracted[name] if name in extracted else inputs[name]
            nodes[name] = operators.apply(cutout_node, inputs, on_host)
        return nodes

    @property
    def sent_bytes(self) -> int:
        """The bytes that the host sends to DALI for one sample's fields."""
        total = sum(transfer.nbytes for transfer in self._transfers)
        for fields in self._field_sets_with_own_arrays:
            for field in fields:
                if field.name in self._operators:
                    total += self._operators[field.name].input_cutout.nbytes
                else:
                    total += field.array_spec.nbytes
        return total

    @property
    def working_bytes(self) -> int:
        """The most that one sample's intermediate arrays take on the device."""
        # Transfer buffers are copied twice: to take their channels apart, and into the cutouts.
        transfer_bytes = sum(2 * transfer.nbytes for transfer in self._transfers)
        operator_bytes = sum(operators.working_bytes for operators in self._operators.values())
        return transfer_bytes + operator_bytes

    def _try_transfer_buffers(self, fields: Sequence[Field]) -> bool:
        """Put fields that share a cutout in transfer buffers, if that pays. Returns whether it did.

        It pays if it sends fewer bytes, or as many and spares the host a slow kind of copy.
        """
        if any(field.name in self._fallback_reasons for field in fields):
            return False
        usual_operators = [self._operators[field.name] for field in fields]
        usual_cutouts = [operators.input_cutout for operators in usual_operators]
        # The buffers keep the shared cutout's order of spatial axes, so all must expect that order.
        if any(cutout.space != fields[0].cutout.space for cutout in usual_cutouts):
            return False
        is_copy_fast = all(
            is_copied_in_runs(operators.field_as_read) for operators in usual_operators
        )
        if is_copy_fast and len(fields) == 1:
            return False

        transfer = TransferBuffers(fields)
        usual_bytes = sum(cutout.nbytes for cutout in usual_cutouts)
        if transfer.nbytes > usual_bytes or (transfer.nbytes == usual_bytes and is_copy_fast):
            return False

        # Out of transfer buffers, fields come with their channels first, and need other operators.
        planar_operators = {}
        for usual in usual_operators:
            planar = FieldOperators(usual.delivered_field, usual.packing_table, is_planar=True)
            if planar.explain_if_unsupported(self.options):
                return False
            planar_operators[planar.field.name] = planar
        if explain_if_too_large(transfer.warps, arithmetic_values=0, options=self.options):
            return False
        self._operators |= planar_operators
        self._transfers.append(transfer)
        return True

    def _make_field_writer(self, fields: Sequence[Field], reader: Reader) -> Writer:
        """Make the writer that fills an array for each of these fields, which share a cutout."""
        fields = [read_swapped_if_possible(field, self.catalog) for field in fields]
        first = fields[0]
        is_plain_copy = (
            len(fields) == 1
            and first.name in self._operators
            and is_copied_in_runs(first)
            and not first.cutout.is_swapped
            and self.options.reads_every_row
            and compute_safe_range(first) is None  # no value can overflow
        )
        if is_plain_copy:
            cutout = self._operators[first.name].input_cutout
            return self._make_copying_writer(first.name, cutout, reader)
        field_recipes = [self._make_recipes(field) for field in fields]
        writer = TransformingWriter(field_recipes, self.catalog, reader, self.options)
        return cut_slab_if_needed(writer, first)

    def _make_recipes(self, field: Field) -> FieldRecipes:
        """Make recipes that copy a field for its operators, or that transform it if it has none."""
        if field.name in self._fallback_reasons:
            return make_transform_recipes(field.before_slab_cut())
        operators = self._operators[field.name]
        layout = operators.input_cutout.axis_order
        limits = compute_stored_limits(field)
        return make_copy_recipes(field, layout, limits, checked_fields=[operators.field])

    def _make_buffer_writer(
        self, buffer: Field, transfer: TransferBuffers, reader: Reader
    ) -> Writer:
        """Make the writer that fills one transfer buffer, which is described as a field."""
        limits = transfer.safe_limits(buffer)
        if limits is None and self.options.reads_every_row:
            return self._make_copying_writer(buffer.name, buffer.cutout, reader)
        checked_fields = [self._operators[field.name].field for field in transfer.fields]
        recipes = make_copy_recipes(buffer, buffer.layout, limits, checked_fields)
        return TransformingWriter([recipes], self.catalog, reader, self.options)

    def _make_copying_writer(self, name: str, cutout: Cutout, reader: Reader) -> Writer:
        cutout_reader = self.make_cutout_reader(cutout, reader)
        return CopyingWriter(ArraySpec(name, cutout.shape, cutout.dtype), cutout_reader)


def _plan_operators(field: Field, catalog: Catalog) -> FieldOperators:
    """Plan a field's operators. They also unpack it, unless its values could then overflow.

    In that case the host unpacks them, since only the host can check them.
    """
    packing_table = make_packing_table(field, catalog)
    if packing_table and packing_table.can_overflow(field.before_slab_cut()):
        packing_table = None
    return FieldOperators(field, packing_table)
