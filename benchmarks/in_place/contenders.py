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
from benchmarks.in_place.works import Selection, Work
from benchmarks.timing import endless
from dali_cosmo.torch import Loader

Locations = list[tuple[int, Selection]]  # of each sample: the file's number, and the selection
Batch = tuple[list[torch.Tensor], Callable[[], Locations]]
Request = tuple[str, str, Selection, np.ndarray]  # a file, an array, a selection, and its target
Read = Callable[[Sequence[Request]], None]
Library = Callable[[Work], Read]

_OUR_WARM_UP_BATCHES = 16
_BARE_REQUEST_BYTES = 2**20
_BARE_REQUESTS_AT_ONCE = 64


def _one_by_one(open_array: Callable[[str, str], Any]) -> Read:
    """Serve requests in turn, from arrays that are opened once."""
    open_array = functools.cache(open_array)

    def read(requests: Sequence[Request]) -> None:
        for file, name, selection, target in requests:
            target[...] = open_array(file, name)[selection]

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
    """Read with no read-ahead, since s3fs's default would fetch megabytes for each sample."""
    import s3fs

    files = s3fs.S3FileSystem(endpoint_url=work.endpoint)
    return _one_by_one(lambda file, name: h5py.File(files.open(file, cache_type="none"))[name])


def tensorstore(work: Work) -> Read:
    """A whole batch is in flight at once. A small cache keeps the indexes of shards."""
    import tensorstore

    limits = {"cache_pool": {"total_bytes_limit": 2**22}, "s3_request_concurrency": {"limit": 128}}
    context = tensorstore.Context(limits | {"aws_credentials": {"type": "environment"}})

    @functools.cache
    def open_array(file: str, name: str) -> Any:
        if work.endpoint:
            key = file.removeprefix(f"s3://{servers.BUCKET}/")
            kvstore = {
                "driver": "s3",
                "bucket": servers.BUCKET,
                "endpoint": work.endpoint,
                "path": f"{key}/{name}/",
                "aws_region": "us-east-1",
            }
        else:
            kvstore = {"driver": "file", "path": f"{file}/{name}/"}
        spec = {"driver": "auto", "kvstore": kvstore}
        return tensorstore.open(spec, context=context, recheck_cached="open").result()

    def read(requests: Sequence[Request]) -> None:
        copies = []
        for file, name, selection, target in requests:
            source = open_array(file, name).oindex[selection].translate_to[0]
            copies.append(tensorstore.array(target, copy=False, write=True).write(source))
        for copy in copies:
            copy.result()

    return read


class _Batches(torch.utils.data.Dataset):
    """A dataset whose items are whole batches, read by another library."""

    def __init__(self, work: Work, library: Library) -> None:
        self._work = work
        self._get_read = functools.cache(lambda: library(work))  # first called in the worker

    def __getitem__(self, step: int) -> list[torch.Tensor]:
        work = self._work
        locations = self.draw(step)
        batch = [_allocate((work.batch_size, *work.sample_shape)) for _ in work.arrays]
        requests = []
        for name, field in zip(work.arrays, batch, strict=True):
            for (file, selection), target in zip(locations, field.numpy(), strict=True):
                requests.append((work.files[file], name, selection, target))
        self._get_read()(requests)
        return batch

    def draw(self, step: int) -> Locations:
        random = np.random.default_rng(step)
        indices = random.integers(self._work.samples, size=self._work.batch_size)
        return [self._work.draw(index, random) for index in indices]


def _allocate(shape: tuple[int, ...]) -> torch.Tensor:
    """An empty tensor; in a worker, in shared memory. PyTorch's collation spares a copy so too."""
    if not torch.utils.data.get_worker_info():
        return torch.empty(shape)
    return torch.empty(0).set_(torch.UntypedStorage._new_shared(4 * math.prod(shape))).view(shape)


def _theirs(work: Work, library: Library, workers: int) -> Iterator[Batch]:
    data = _Batches(work, library)
    loader = torch.utils.data.DataLoader(data, None, sampler=range(2**40), num_workers=workers)
    for step, fields in enumerate(loader):
        yield fields, functools.partial(data.draw, step)


def _ours(work: Work) -> Iterator[Batch]:
    def locate(indices: torch.Tensor, origins: torch.Tensor) -> Locations:
        return list(map(work.locate, indices.tolist(), origins.tolist()))

    outputs = [*work.arrays, "index", "origin"]
    with Loader(work.spec(), work.batch_size, device="cpu", outputs=outputs, cache=None) as loader:
        for *fields, index, origin in endless(loader):
            yield fields, functools.partial(locate, index, origin)


def _check(work: Work, local_files: Sequence[str], batch: Batch) -> None:
    """Compare a batch with what h5py or zarr reads from the local files."""
    import zarr

    fields, get_locations = batch
    for name, field in zip(work.arrays, fields, strict=True):
        for (file, selection), values in zip(get_locations(), field.numpy(), strict=True):
            path = local_files[file]
            if path.endswith(".h5"):
                with h5py.File(path) as opened:
                    expected = opened[name][selection]
            else:
                expected = zarr.open_array(f"{path}/{name}", mode="r").oindex[selection]
            np.testing.assert_array_equal(values.reshape(expected.shape), expected)


def samples_per_second(
    work: Work, local_files: Sequence[str], library: Library | None, workers: int, seconds: float
) -> float:
    """Check a contender's first batch, and time its steady state. With no library, it is ours."""
    burst = max(1, workers)  # workers deliver in bursts
    if library:
        batches = _theirs(work, library, workers)
        warm_up_batches = 2 * burst
    else:
        batches = _ours(work)
        warm_up_batches = _OUR_WARM_UP_BATCHES
    _check(work, local_files, next(batches))
    for _ in range(warm_up_batches):  # what was fetched ahead meanwhile
        next(batches)
    count = 0
    started = time.perf_counter()
    while count % burst or time.perf_counter() - started < seconds:
        next(batches)
        count += 1
    return count * work.batch_size / (time.perf_counter() - started)


def bare_requests(work: Work, seconds: float) -> float:
    """What the server gives, in bytes a second, to a client that only asks for ranges of 1 MiB."""
    import asyncio

    from obstore.store import S3Store

    store = S3Store(servers.BUCKET, endpoint=work.endpoint, client_options={"allow_http": True})
    objects = [meta for meta in store.list().collect() if meta["size"] > 2 * _BARE_REQUEST_BYTES]
    random = np.random.default_rng(0)
    started = time.perf_counter()

    async def ask() -> int:
        total = 0
        while time.perf_counter() - started < seconds:
            meta = objects[random.integers(len(objects))]
            start = int(random.integers(meta["size"] - _BARE_REQUEST_BYTES))
            data = await store.get_range_async(
                meta["path"], start=start, length=_BARE_REQUEST_BYTES
            )
            total += len(data)
        return total

    async def ask_many() -> int:
        return sum(await asyncio.gather(*(ask() for _ in range(_BARE_REQUESTS_AT_ONCE))))

    return asyncio.run(ask_many()) / (time.perf_counter() - started)
