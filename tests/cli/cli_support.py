"""Small data sets that the tests of several commands share."""

from support import noise, write

MAPS = noise((8, 4, 4, 2), "f4")  # (n, x, y, c)


def one_field_spec(folder, values, storage=None, **field_keys):
    """Write `values` as the dataset v of a.h5. Return a spec that reads it as the field x."""
    path = write(folder / "a.h5", {"v": values}, **(storage or {}))
    return {"files": path, "fields": {"x": {"dataset": "v", "axes": "nxyc", **field_keys}}}


def windowed_spec(folder, values, storage=None, **field_keys):
    """Like `one_field_spec`, with time: x has a window's frames 0 and 1, and `next` its frame 3."""
    spec = one_field_spec(folder, values, storage, axes="ntxyc", frames=[0, 2], **field_keys)
    spec["fields"]["next"] = {**spec["fields"]["x"], "frames": 3}
    return spec
