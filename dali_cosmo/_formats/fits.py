"""The images in FITS files. astropy reads the headers, and decodes tile-compressed images.

A file is a row of *HDUs*, each a header of *cards* and then an image or a table. An HDU is called
by its name, EXTNAME, or by its number from 0. Shapes are as astropy gives them: NAXIS1 comes last.
"""

import collections
import contextlib
import errno
import functools
import math
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dali_cosmo._arrays import Array
from dali_cosmo._errors import missing_extra_error, suggest
from dali_cosmo._formats.declaration import UNKNOWN, Clues, Declaration
from dali_cosmo._formats.format import (
    FITS_SIGNATURE,
    SIGNATURE_BYTES,
    DatasetInfo,
    Format,
    brief_reason,
    diagnose_by_signature,
    require_label_size,
)
from dali_cosmo._formats.packing import Packing, UnpackOptions
from dali_cosmo._formats.raw import describe_contiguous
from dali_cosmo._formats.stored_array import WHOLE_FILE, StoredArray
from dali_cosmo._formats.tables.table import ColumnSelection, Table, select_from_dataset
from dali_cosmo._spec.values import int_if_whole
from dali_cosmo._storage.failures import CUT_SHORT, Unreadable, explain_error
from dali_cosmo._storage.file_objects import open_binary
from dali_cosmo._storage.stores.path import StorePath

Hdu = Any  # one of astropy's

_TYPE_OF_BITPIX = {8: "u1", 16: ">i2", 32: ">i4", 64: ">i8", -32: ">f4", -64: ">f8"}
# Cards that only say how an image is stored, so `inspect` does not offer them as labels.
_STORAGE_CARDS = (
    "SIMPLE",
    "BITPIX",
    "NAXIS",
    "EXTEND",
    "PCOUNT",
    "GCOUNT",
    "BSCALE",
    "BZERO",
    "BLANK",
)


class Fits(Format):
    """An open FITS file."""

    suffixes = (".fits", ".fit", ".fts", ".fz")
    has_paths = True
    library = "astropy"
    lock = threading.RLock()  # some of its decoders keep their state in global variables

    def __init__(self, path: StorePath) -> None:
        try:
            from astropy.io import fits
        except ImportError as error:
            raise missing_extra_error(f"{path}, as FITS,", "astropy", error) from None
        super().__init__(path)
        self._astropy = fits
        file = open_binary(path)
        self._close_file = weakref.finalize(self, file.close)  # a reader only drops what it keeps
        # astropy would unzip a file, and then give offsets in what it has unzipped.
        first_bytes = file.read(SIGNATURE_BYTES)
        if not first_bytes.startswith(FITS_SIGNATURE):
            raise Unreadable(diagnose_by_signature(first_bytes) or "is not a FITS file.")
        file.seek(0)
        with _wording_errors():
            self._hdus = fits.open(file, memmap=False, do_not_scale_image_data=True)

    def close(self) -> None:
        self._close_file()

    def list_paths(self, most_slashes: float = math.inf) -> Iterator[str]:
        return iter(self._hdus_by_path)

    def array(self, name: str, unpacking: UnpackOptions) -> StoredArray:
        with _wording_errors():
            path = self._find_path(name) if name else self._find_first_image()
            return self._describe(path, name=path if name else WHOLE_FILE, unpacking=unpacking)

    def table(self, name: str, selection: ColumnSelection, unpacking: UnpackOptions) -> Table:
        array = self.array(name, unpacking)
        require_label_size(array.name, array.nbytes)
        values = np.empty(array.shape, array.dtype)
        self.read(array, [range(length) for length in array.shape], values)
        packing = array.packing
        if packing and _only_changes_sign(packing, values.dtype):
            packing = packing._replace(offset=0, missing=tuple(_shifted_missing(packing)))
            values = _with_other_sign(values)
        table = select_from_dataset(array.name, values, selection).unpack(packing)
        return table._replace(declaration=array.declaration)

    def attribute(self, path: str, selection: ColumnSelection) -> Table:
        name, _, keyword = path.rpartition("/")
        with _wording_errors():
            headers = self._headers_at(name)
            if not name and keyword in headers[0]:  # the first header speaks for the whole file
                headers = headers[:1]
            values = [_read_card(header, keyword) for header in headers if keyword in header]
            if not values:
                keywords = [known for header in headers for known in header if known]
                raise Unreadable(f"has no card {path!r}. {suggest(keyword, keywords)}")
        if any(value != values[0] for value in values[1:]):
            raise Unreadable(
                f"has other values of {path!r} in different HDUs. Say which you mean, as in "
                f"<HDU>/{path}. {suggest('', self._hdus_by_path)}"
            )
        if not isinstance(values[0], int | float | complex | str):
            raise Unreadable(f"has no value in the card {path!r}. Name another.")
        return select_from_dataset(path, np.array(values[0]), selection)

    def numeric_attributes(self, path: str) -> dict[str, bytes]:
        numbers = {}
        with _wording_errors():
            if path and self._hdus_by_path[path] is self._hdus[0]:
                return {}  # those are the file's own
            for card in self._headers_at(path)[0].cards:
                is_storage = card.keyword.rstrip("0123456789") in _STORAGE_CARDS
                with contextlib.suppress(self._astropy.VerifyError):
                    if isinstance(card.value, int | float) and not is_storage:
                        numbers[card.keyword] = repr(card.value).encode()
        return numbers

    def list_datasets(self) -> Iterator[DatasetInfo]:
        with _wording_errors():
            paths = [path for path, hdu in self._hdus_by_path.items() if hdu.header.get("NAXIS")]
            return iter([self._list_dataset(path, is_alone=len(paths) == 1) for path in paths])

    def read(self, array: StoredArray, cells: Sequence[range], out: Array) -> None:
        with _wording_errors():
            if array.name == WHOLE_FILE:
                hdu = next(filter(self._is_image, self._hdus))
            else:
                hdu = self._hdus[int(array.name) if array.name.isdigit() else array.name]
            box = hdu.section[tuple(slice(axis.start, axis.stop) for axis in cells)]
        out[...] = box[tuple(slice(None, None, axis.step) for axis in cells)]

    # Finding HDUs

    @functools.cached_property
    def _hdus_by_path(self) -> dict[str, Hdu]:
        """Each HDU by its name, or by its number if the name would not tell which it is."""
        with _wording_errors():
            names = [str(hdu.name).upper() for hdu in self._hdus]
        counts = collections.Counter(names)
        hdus = {}
        for number, name in enumerate(names):
            is_usable = name and counts[name] == 1 and not name.isdigit() and "/" not in name
            hdus[name if is_usable else str(number)] = self._hdus[number]
        return hdus

    def _find_path(self, name: str) -> str:
        paths = list(self._hdus_by_path)
        if name.isdigit() and int(name) < len(paths):
            return paths[int(name)]
        if name.upper() in paths:
            return name.upper()
        numbers = [number for number, hdu in enumerate(self._hdus) if hdu.name == name.upper()]
        if numbers:
            raise Unreadable(
                f"has several HDUs called {name!r}. Name one by its number: {numbers}."
            )
        if any(name in hdu.header for hdu in self._hdus):
            raise Unreadable(f"has no HDU {name!r}, but a card. For a label, write `attribute`.")
        raise Unreadable(f"has no HDU {name!r} among its {len(paths)}. {suggest(name, paths)}")

    def _find_first_image(self) -> str:
        """Give its path; or with no image, that of the first table, for the error to describe."""
        with_data = [path for path, hdu in self._hdus_by_path.items() if hdu.header.get("NAXIS")]
        if not with_data:
            raise Unreadable("has no image, only headers. If it was cut short, copy it again.")
        images = (path for path in with_data if self._is_image(self._hdus_by_path[path]))
        return next(images, with_data[0])

    def _headers_at(self, name: str) -> list[Any]:
        """The named HDU's header; or by default all, beginning with the file's own."""
        if name:
            return [self._hdus_by_path[self._find_path(name)].header]
        return [hdu.header for hdu in self._hdus]

    def _is_image(self, hdu: Hdu) -> bool:
        fits = self._astropy
        has_image_type = isinstance(hdu, fits.PrimaryHDU | fits.ImageHDU | fits.CompImageHDU)
        return has_image_type and not isinstance(hdu, fits.GroupsHDU) and bool(hdu.shape)

    # Describing images

    def _describe(self, path: str, name: str, unpacking: UnpackOptions) -> StoredArray:
        hdu = self._hdus_by_path[path]
        self._require_image(path, hdu)
        header = hdu.header
        version = self.file_versions[self.path]
        dtype = np.dtype(_TYPE_OF_BITPIX[header["BITPIX"]])
        offset = hdu.fileinfo()["datLoc"]
        array = describe_contiguous(version, name, hdu.shape, dtype, offset, is_fortran=False)
        if isinstance(hdu, self._astropy.CompImageHDU):
            array = array.replace(
                needs_library_because=f"tiles compressed with {hdu.compression_type}",
                typestr=dtype.newbyteorder("=").str,
                offset=0,
                chunks=tuple(map(int, hdu.tile_shape)),
            )
        elif min(array.shape) < 0 or offset + array.nbytes > version.size:
            raise Unreadable(f"HDU {path} has the shape {array.shape}, but {CUT_SHORT}")
        if unpacking.is_on:
            array = array.replace(packing=_read_packing(header, dtype, unpacking))
        units = _read_card(header, "BUNIT")
        if units:
            array = array.replace(declaration=Declaration(units=str(units)))
        return array

    def _require_image(self, path: str, hdu: Hdu) -> None:
        header = hdu.header
        # A map that was projected onto a plane may have kept the cards.
        is_plane = self._is_image(hdu) and len(hdu.shape) > 1
        has_healpix_cards = header.get("PIXTYPE") == "HEALPIX" or "NSIDE" in header
        if has_healpix_cards and not is_plane:
            raise Unreadable(
                f"HDU {path} is a HEALPix map, whose pixels cover a sphere and form no grid. "
                "Project it onto flat images first."
            )
        if self._is_image(hdu):
            return
        if not header.get("NAXIS"):
            paths = [other for other, image in self._hdus_by_path.items() if self._is_image(image)]
            raise Unreadable(f"HDU {path} is only a header, with no image. {suggest('', paths)}")
        raise Unreadable(
            f"HDU {path} is a table ({type(hdu).__name__}), not an image. For labels, save its "
            "columns as .csv or .npy."
        )

    def _list_dataset(self, path: str, is_alone: bool) -> DatasetInfo:
        name = WHOLE_FILE if is_alone else path
        try:
            array = self._describe(path, name, UnpackOptions())
        except Unreadable as error:
            return DatasetInfo(name, brief_reason(f"HDU {path}", error))
        return DatasetInfo(
            name,
            array,
            array.shape,
            array.dtype.name,
            array.chunks,
            clues=_guess_axes(array.shape),
            is_packed=bool(array.packing),
        )


@contextlib.contextmanager
def _wording_errors() -> Iterator[None]:
    """Make an `Unreadable` of what astropy's parsers and decoders raise, which is of many kinds."""
    try:
        yield
    except OSError as error:
        if error.errno == errno.EINVAL:  # from a seek past the data that a header claims
            raise Unreadable("claims more data than any file holds. It is damaged.") from None
        raise
    except (Unreadable, MemoryError):
        raise
    except Exception as error:
        raise Unreadable(explain_error(error)) from None


def _guess_axes(shape: Sequence[int]) -> Clues:
    """NAXIS1 is x and NAXIS2 is y. NAXIS3 is z only in a cube: often it is a frequency or a bin."""
    if len(shape) < 2:
        return Clues()
    is_cube = len(shape) > 2 and shape[-3] == shape[-2] == shape[-1]
    space = "zyx" if is_cube else "yx"
    return Clues(origin="FITS's order of axes", axes=space.rjust(len(shape), UNKNOWN))


def _read_card(header: Any, keyword: str) -> Any:
    """Give a card's value, or None. Some programs leave out the quotes around a text."""
    if keyword not in header:
        return None
    card = header.cards[keyword]
    card.verify("silentfix+ignore")
    return card.value


def _read_packing(header: Any, dtype: np.dtype[Any], unpacking: UnpackOptions) -> Packing | None:
    """Make the packing that BSCALE, BZERO and BLANK describe. None if they change no value."""
    # As an int, the 2**63 of unsigned 64-bit integers stays exact.
    offset = int_if_whole(float(header.get("BZERO", 0)))
    packing = Packing(scale=float(header.get("BSCALE", 1)), offset=offset)
    if dtype.kind != "f" and isinstance(header.get("BLANK"), int):  # floats have NaN instead
        return packing._replace(
            missing=(header["BLANK"],),
            keeps_missing=unpacking.keeps_missing,
            missing_attributes=("BLANK",),
        )
    if packing.is_scaled:
        return packing
    return None


def _only_changes_sign(packing: Packing, dtype: np.dtype[Any]) -> bool:
    """Whether it is FITS's way to store unsigned integers, or signed bytes: half a range apart."""
    half_range = 2 ** (8 * dtype.itemsize - 1)
    offset = {"i": half_range, "u": -half_range}.get(dtype.kind)
    return packing.scale == 1 and packing.offset == offset


def _shifted_missing(packing: Packing) -> list[float]:
    return [value + int(packing.offset) for value in packing.missing]


def _with_other_sign(stored: Array) -> Array:
    """Add half the type's range, exactly, so that such integers stay integers."""
    other_kind = "u" if stored.dtype.kind == "i" else "i"
    bits = stored.astype(f"u{stored.itemsize}")
    highest_bit = bits.dtype.type(2 ** (8 * stored.itemsize - 1))
    return np.asarray(bits ^ highest_bit).view(f"{other_kind}{stored.itemsize}")
