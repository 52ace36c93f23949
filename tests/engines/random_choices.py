"""What the tests that draw random data sets share."""

# Keywords of `create_dataset`: contiguous, chunked, compressed, and a filter that only h5py reads.
STORAGE = [{}, {}, {"chunks": True}, {"compression": "lzf", "shuffle": True}, {"scaleoffset": 0}]


def pick(random, choices):
    """Like `random.choice`, but for any objects, which it does not turn into an array."""
    return choices[random.integers(len(choices))]


def shuffled(random, letters):
    return "".join(random.permutation(list(letters)))


def full_symmetry(space):
    """The spec's `symmetry` that flips and permutes all of these axes."""
    return {"flip": space, "permute": space if len(space) > 1 else ""}
