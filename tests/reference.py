"""What a sample should be, in plain NumPy and float64. It shares no code with the package."""

import numpy as np


def cut(volume, origin, size, steps=None):
    """A crop of a (c, x, y, z) array, wrapping around."""
    for axis, (start, count) in enumerate(zip(origin, size, strict=True)):
        cells = start + np.arange(count) * (steps[axis] if steps else 1)
        volume = np.take(volume, cells, axis=axis + 1, mode="wrap")
    return volume


def apply_symmetry(volume, matrix, vectors=(), pseudovectors=()):
    """Apply a symmetry: the cell at v, from the centre, moves to `matrix @ v`. So do vectors."""
    shape = np.array(volume.shape[1:])
    centre = (shape - 1) / 2
    stored = np.indices(shape).reshape(len(shape), -1)
    delivered = (matrix @ (stored - centre[:, None]) + centre[:, None]).astype(int)
    result = np.zeros_like(volume)
    result[(slice(None), *delivered)] = volume[(slice(None), *stored)]
    return apply_symmetry_to_components(result, matrix, vectors, pseudovectors)


def apply_symmetry_to_components(volume, matrix, vectors=(), pseudovectors=(), tensors=()):
    """Apply a symmetry to the components of vectors and tensors, each a list of channels."""
    result = volume.copy()
    for channels in vectors:
        result[channels] = np.tensordot(matrix, volume[channels], 1)
    handedness = round(np.linalg.det(matrix))
    for channels in pseudovectors:
        result[channels] = handedness * np.tensordot(matrix, volume[channels], 1)
    for channels in tensors:
        tensor = volume[channels].reshape(len(matrix), len(matrix), -1)
        rotated = np.einsum("ij,jkc,lk->ilc", matrix, tensor, matrix)
        result[channels] = rotated.reshape(len(channels), *volume.shape[1:])
    return result


def yeo_johnson(x, power):
    def branch(exponent):
        if exponent == 0:
            return np.log1p(abs(x))
        return np.expm1(exponent * np.log1p(abs(x))) / exponent

    return np.where(x >= 0, branch(power), -branch(2 - power))


def normalize(volume, steps):
    """Apply a spec's `normalize` steps to an array whose first axis is its channels."""
    x = volume.astype(np.float64)

    def per_channel(numbers):
        return np.reshape(numbers, (-1,) + (1,) * (x.ndim - 1))

    for step in steps:
        if isinstance(step, str):
            step = {step: None}
        [(name, given)] = step.items()
        if name == "divide_by_mean":
            x = x / x.mean()
        elif name == "scale":
            x = x * per_channel(given)
        elif name == "shift":
            x = x + per_channel(given)
        elif name == "symlog":
            x = np.sign(x) * np.log1p(abs(x))
        elif name == "standardize":
            x = (x - per_channel(given["mean"])) / per_channel(given["std"])
        elif name == "rescale":
            src_low, src_high = map(per_channel, given["src"])
            dst_low, dst_high = map(per_channel, given["dst"])
            x = dst_low + (dst_high - dst_low) * (x - src_low) / (src_high - src_low)
        elif name == "clip":
            x = np.minimum(np.maximum(x, per_channel(given[0])), per_channel(given[1]))
        elif name == "fill_nan":
            x = np.where(x == x, x, per_channel(given))
        elif name == "yeo_johnson":
            powers = np.broadcast_to(given, len(x))
            x = np.stack([yeo_johnson(*pair) for pair in zip(x, powers, strict=True)])
        else:
            x = {"log": np.log, "log10": np.log10, "log1p": np.log1p, "asinh": np.arcsinh}[name](x)
    return x


def arrange(array, axes, layout):
    """Reorder named axes, adding or removing a channel axis of one."""
    if "c" not in axes:
        array = array[None]
        axes = "c" + axes
    return np.einsum(f"{axes}->{layout}", array)
