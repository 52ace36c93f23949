"""What a sample should be, in plain NumPy and float64. It shares no code with the package."""

import numpy as np


def cut(volume, origin, size, steps=None):
    """A crop of a (c, x, y, z) array, wrapping around."""
    for axis, (start, count) in enumerate(zip(origin, size, strict=True)):
        cells = start + np.arange(count) * (steps[axis] if steps else 1)
        volume = np.take(volume, cells, axis=axis + 1, mode="wrap")
    return volume


def turn(volume, matrix, vectors=(), pseudovectors=()):
    """Move the cell at position v, from the centre, to `matrix @ v`, and turn vectors likewise."""
    shape = np.array(volume.shape[1:])
    centre = (shape - 1) / 2
    stored = np.indices(shape).reshape(len(shape), -1)
    delivered = (matrix @ (stored - centre[:, None]) + centre[:, None]).astype(int)
    result = np.zeros_like(volume)
    result[(slice(None), *delivered)] = volume[(slice(None), *stored)]
    return turn_components(result, matrix, vectors, pseudovectors)


def turn_components(volume, matrix, vectors=(), pseudovectors=(), tensors=()):
    result = volume.copy()
    for lists, factor in ((vectors, 1), (pseudovectors, round(np.linalg.det(matrix)))):
        for channels in lists:
            result[channels] = factor * np.tensordot(matrix, volume[channels], 1)
    for channels in tensors:
        tensor = volume[channels].reshape(len(matrix), len(matrix), -1)
        turned = np.einsum("ij,jkc,lk->ilc", matrix, tensor, matrix)
        result[channels] = turned.reshape(len(channels), *volume.shape[1:])
    return result


def yeo_johnson(x, power):
    above = np.log1p(abs(x)) if power == 0 else np.expm1(power * np.log1p(abs(x))) / power
    other = 2 - power
    below = np.log1p(abs(x)) if other == 0 else np.expm1(other * np.log1p(abs(x))) / other
    return np.where(x >= 0, above, -below)


def normalize(volume, steps):
    x = volume.astype(np.float64)

    def per_channel(numbers):
        return np.reshape(numbers, (-1,) + (1,) * (x.ndim - 1))

    for step in steps:
        name, given = (step, None) if isinstance(step, str) else next(iter(step.items()))
        if name == "divide_by_mean":
            x = x / x.mean()
        elif name == "scale":
            x = x * per_channel(given)
        elif name == "standardize":
            x = (x - per_channel(given["mean"])) / per_channel(given["std"])
        elif name == "rescale":
            a, b, c, d = map(per_channel, given["src"] + given["dst"])
            x = c + (d - c) * (x - a) / (b - a)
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
        array, axes = array[None], "c" + axes
    return np.einsum(f"{axes}->{layout}", array)
