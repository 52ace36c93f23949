"""Our loader, and DataLoaders over other libraries, in which each worker opens the data itself."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import h5py
import numpy as np
import torch

from benchmarks import servers
from benchmarks.in_place.works import Window, Work
from benchmarks.timing import endless
from dali_cosmo.torch import Loader

Batch = tuple[list[torch.Tensor], Callable[[], list[tuple[int, Window]]]]
Request = tuple[str, str, Window, np.ndarray]  # a file, an array, a window, and where to put it
Read = Callable[[Sequence[Request]], None]


def _one_by_one(opened: Callable[[str, str], Any]) -> Read:
    opened = functools.cache(opened)

    def read(requests: Sequence[Request]) -> None:
        for file, name, window, into in requests:
            into[...] = opened(file, name)[window]

    return read


def xarray(work: Work) -> Read:
    import xarray

    options = {"chunks": None, "mask_and_scale": False, "consolidated": False}
    return _one_by_one(lambda file, name: xarray.open_zarr(file, **options)[name].variable)


def zarrs(work: Work) -> Read:
    import zarr

    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    return _one_by_one(lambda file, name: zarr.open_array(f"{file}/{name}", mode="r").oindex)


def h5py_and_s3fs(work: Work) -> Read:
    """With no read-ahead, where s3fs's default would fetch megabytes for each sample."""
    import s3fs

    files = s3fs.S3FileSystem(endpoint_url=work.endpoint)
    return _one_by_one(lambda file, name: h5py.File(files.open(file, cache_type="none"))[name])


def tensorstore(work: Work) -> Read:
    """A whole batch is in flight at once. A small cache keeps the indexes of shards."""
    import tensorstore

    limits = {"cache_pool": {"total_bytes_limit": 2**22}, "s3_request_concurrency": {"limit": 128}}
    context = tensorstore.Context(limits | {"aws_credentials": {"type": "environment"}})

    @functools.cache
    def opened(file: str, name: str) -> Any:
        place = {"driver": "file", "path": f"{file}/{name}/"}
        if work.endpoint:
            place = {"driver": "s3", "bucket": servers.BUCKET, "endpoint": work.endpoint}
            place |= {"path": f"{file.split('/', 3)[3]}/{name}/", "aws_region": "us-east-1"}
        spec = {"driver": "auto", "kvstore": place}
        return tensorstore.open(spec, context=context, recheck_cached="open").result()

    def read(requests: Sequence[Request]) -> None:
        copies = [
            tensorstore.array(into, copy=False, write=True).write(
                opened(file, name).oindex[window].translate_to[0]
            )
            for file, name, window, into in requests
        ]
        for copy in copies:
            copy.result()

    return read


class _Batches(torch.utils.data.Dataset):
    def __init__(self, work: Work, library: Callable[[Work], Read]) -> None:
        self._work, self._reader = work, functools.cache(lambda: library(work))

    def __getitem__(self, step: int) -> list[torch.Tensor]:
        work, drawn = self._work, self.drawn(step)
        batch = [_shared_in_a_worker((work.batch_size, *work.sample_shape)) for _ in work.arrays]
        self._reader()(
            [
                (work.files[file], name, window, into)
                for name, field in zip(work.arrays, batch, strict=True)
                for (file, window), into in zip(drawn, field.numpy(), strict=True)
            ]
        )
        return batch

    def drawn(self, step: int) -> list[tuple[int, Window]]:
        work, random = self._work, np.random.default_rng(step)
        return [work.drawn(n, random) for n in random.integers(work.samples, size=work.batch_size)]


def _shared_in_a_worker(shape: tuple[int, ...]) -> torch.Tensor:
    """As PyTorch's own collation does, to spare a copy."""
    if not torch.utils.data.get_worker_info():
        return torch.empty(shape)
    return torch.empty(0).set_(torch.UntypedStorage._new_shared(4 * math.prod(shape))).view(shape)


def _theirs(work: Work, library: Callable[[Work], Read], workers: int) -> Iterator[Batch]:
    data = _Batches(work, library)
    loader = torch.utils.data.DataLoader(data, None, sampler=range(2**40), num_workers=workers)
    for step, fields in enumerate(loader):
        yield fields, functools.partial(data.drawn, step)


def _ours(work: Work) -> Iterator[Batch]:
    def drawn(index: torch.Tensor, origin: torch.Tensor) -> list[tuple[int, Window]]:
        return list(
            map(work.placed, index.tolist(), origin.tolist() if work.crop else [()] * len(index))
        )

    outputs = [*work.arrays, "index", "origin"]
    with Loader(work.spec(), work.batch_size, device="cpu", outputs=outputs) as loader:
        for *fields, index, origin in endless(loader):
            yield fields, functools.partial(drawn, index, origin)


def _check(work: Work, local: Sequence[str], batch: Batch) -> None:
    import zarr

    fields, drawn = batch
    for name, field in zip(work.arrays, fields, strict=True):
        for (file, window), values in zip(drawn(), field.numpy(), strict=True):
            if local[file].endswith(".h5"):
                with h5py.File(local[file]) as opened:
                    expected = opened[name][window]
            else:
                expected = zarr.open_array(f"{local[file]}/{name}", mode="r").oindex[window]
            np.testing.assert_array_equal(values.reshape(expected.shape), expected)


def samples_per_second(
    work: Work,
    local: Sequence[str],
    library: Callable[[Work], Read] | None,
    workers: int,
    seconds: float,
) -> float:
    """In the steady state, after a check against the `local` files. With no library, ours."""
    batches, turn = _theirs(work, library, workers) if library else _ours(work), max(1, workers)
    _check(work, local, next(batches))
    for _ in range(2 * max(turn, 8 * (not library))):  # what was fetched ahead meanwhile
        next(batches)
    count, started = 0, time.perf_counter()
    while count % turn or time.perf_counter() - started < seconds:  # workers deliver in bursts
        next(batches)
        count += 1
    return count * work.batch_size / (time.perf_counter() - started)


def bare_requests(work: Work, seconds: float) -> float:
    """What the server gives, in bytes a second, to a client that only asks for ranges of 1 MiB."""
    import asyncio

    from obstore.store import S3Store

    store = S3Store(servers.BUCKET, endpoint=work.endpoint, client_options={"allow_http": True})
    objects = [meta for meta in store.list().collect() if meta["size"] > 2**21]
    random, started = np.random.default_rng(0), time.perf_counter()

    async def ask() -> int:
        total = 0
        while time.perf_counter() - started < seconds:
            meta = objects[random.integers(len(objects))]
            start = int(random.integers(meta["size"] - 2**20))
            total += len(await store.get_range_async(meta["path"], start=start, length=2**20))
        return total

    async def ask_many() -> int:
        return sum(await asyncio.gather(*(ask() for _ in range(64))))

    return asyncio.run(ask_many()) / (time.perf_counter() - started)
