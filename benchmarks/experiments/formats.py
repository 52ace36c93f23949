"""Stored `.npz` members and plain FITS images, beside `.npy` files of the same samples."""

from benchmarks.experiments import contenders
from benchmarks.experiments.data import CUBES, FORMATS, MAPS
from benchmarks.once.turns import Bench, median, ratio, table
from benchmarks.timing import print_row

_CASES = (
    MAPS,
    MAPS._replace(name="256² maps, only copied", is_augmented=False),
    MAPS._replace(name="256² maps, a file for each", has_file_for_each=True),
    CUBES._replace(name="128³ cubes, a file for each", has_file_for_each=True),
)


def compare(bench: Bench) -> None:
    with table(
        "Formats, from the page cache",
        "Samples",
        "`.npy`, samples/s",
        "`.npz` over that (target: 0.8)",
        "FITS over that (target: 0.8)",
        "`.npz` over `DataLoader`",
        "FITS over `DataLoader`",
    ):
        for samples in _CASES:
            if not bench.wants(samples.name):
                continue
            samples = samples.prepared(bench, *FORMATS)
            turns = {suffix: contenders.turn_of_ours(bench, samples, suffix) for suffix in FORMATS}
            for suffix in ("npz", "fits"):
                turns[f"{suffix} peer"] = contenders.turn_of_best_dataloader(bench, samples, suffix)
            rates = bench.take_turns(turns)
            print_row(
                samples.name,
                median(rates["npy"]),
                ratio(rates["npz"], rates["npy"]),
                ratio(rates["fits"], rates["npy"]),
                ratio(rates["npz"], rates["npz peer"], ".1f"),
                ratio(rates["fits"], rates["fits peer"], ".1f"),
            )
