"""Declares the subcommands of `dali-cosmo` and their flags.

A subcommand's docstring is its help text. Each imports its implementation only when it runs, so
that `--help` is quick.
"""

import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from dali_cosmo import __version__
from dali_cosmo._cli import terminal
from dali_cosmo._errors import DataError, SpecError

app = typer.Typer(
    help="From your files to a spec that trains: inspect, then check, stats, preview and bench.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="A spec's YAML file.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
SplitName = Annotated[str, typer.Option(help="Which split.")]
Shuffle = Annotated[str, typer.Option(help="global or shard.")]
ShuffleBuffer = Annotated[str | None, typer.Option(help="For each rank, such as 4GB.")]
Cache = Annotated[str, typer.Option(help="auto, ram, none, or a folder.")]
CacheSize = Annotated[str | None, typer.Option(help="The most for it to hold, such as 50GB.")]
Mmap = Annotated[bool | None, typer.Option(help="Default: where it is faster.")]

_DEFAULT_PICTURE = Path("preview.png")


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"dali-cosmo {__version__}")
        raise typer.Exit


@app.callback()
def _common_flags(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_show_version)
    ] = False,
) -> None:
    # Typer takes the flags that precede a subcommand from this function's signature.
    pass


@app.command()
def inspect(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Files, globs, folders or URLs.")
    ],
    spec: Annotated[bool, typer.Option("--spec", help="Print a starting spec.")] = False,
    endpoint: Annotated[str | None, typer.Option(help="The server of a bucket.")] = None,
    region: Annotated[str | None, typer.Option(help="The region of a bucket.")] = None,
    anonymous: Annotated[bool, typer.Option("--anonymous", help="For a public bucket.")] = False,
    as_json: AsJson = False,
) -> None:
    """List the datasets in HDF5, Zarr, FITS, .npy and .npz files, and how each would be read."""
    from dali_cosmo._cli.inspect import command

    storage_options = {"endpoint": endpoint, "region": region, "anonymous": anonymous}
    if not command.run(files, storage_options, print_spec=spec, as_json=as_json):
        raise typer.Exit(1)


@app.command()
def check(
    spec: SpecFile,
    batch_size: Annotated[int, typer.Option(min=1, help="Per shard.")] = 1,
    shards: Annotated[int, typer.Option(min=1, help="How many ranks will read.")] = 1,
    shuffle: Shuffle = "global",
    shuffle_buffer: ShuffleBuffer = None,
    cache: Cache = "auto",
    cache_size: CacheSize = None,
    mmap: Mmap = None,
    deep: Annotated[bool, typer.Option("--deep", help="Read every sample.")] = False,
    as_json: AsJson = False,
) -> None:
    """Count samples, steps and memory, and warn of likely mistakes."""
    from dali_cosmo._cli.check import command

    options = _reading_options(shuffle, shuffle_buffer, cache, cache_size, mmap)
    if not command.run(spec, batch_size, shards, options, deep, as_json):
        raise typer.Exit(1)


@app.command()
def stats(spec: SpecFile, as_json: AsJson = False) -> None:
    """Measure the training split's channels and labels, and print `normalize` steps to paste."""
    from dali_cosmo._cli import stats

    stats.run(spec, as_json)


@app.command()
def preview(
    spec: SpecFile,
    output: Annotated[Path, typer.Option("--output", "-o", help="The picture.")] = _DEFAULT_PICTURE,
    samples: Annotated[int, typer.Option(min=1, max=16, help="How many to draw.")] = 3,
    split: SplitName = "train",
    plane: Annotated[
        str | None,
        typer.Option(help="z=12 (a cell of the crop), z or xy. Default: not a blank one."),
    ] = None,
) -> None:
    """Draw slices of a few samples, as stored and as augmented."""
    from dali_cosmo._cli.preview import command

    command.run(spec, output, samples, split, plane)


@app.command()
def bench(
    spec: SpecFile,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Default: up to 4.")] = None,
    split: SplitName = "train",
    seconds: Annotated[float, typer.Option(min=0.01, help="For each stage.")] = 3,
    device: Annotated[str | None, typer.Option(help="cpu, gpu or gpu:N.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="Default: every core.")] = None,
    shuffle: Shuffle = "global",
    shuffle_buffer: ShuffleBuffer = None,
    cache: Cache = "auto",
    cache_size: CacheSize = None,
    mmap: Mmap = None,
    link: Annotated[float, typer.Option(min=0.01, help="GB/s to the GPU; an A100's.")] = 25,
    as_json: AsJson = False,
) -> None:
    """Measure the loader on your data, and name the stage that limits it."""
    from dali_cosmo._cli import bench

    options = {"split": split, "device": device, "threads": threads}
    options |= _reading_options(shuffle, shuffle_buffer, cache, cache_size, mmap)
    bench.run(spec, batch_size, options, seconds, link, as_json)


@app.command()
def demo(
    folder: Annotated[Path | None, typer.Argument(help="Keep the files here.")] = None,
) -> None:
    """Write small shards and stream them through DALI."""
    from dali_cosmo._cli import demo

    demo.run(folder)


def _reading_options(
    shuffle: str, shuffle_buffer: str | None, cache: str, cache_size: str | None, mmap: bool | None
) -> dict[str, Any]:
    """Turn the flags that `check` and `bench` share into a loader's options."""
    return {
        "shuffle": shuffle,
        "shuffle_buffer": shuffle_buffer,
        "cache": None if cache.lower() == "none" else cache,
        "cache_size": cache_size,
        "mmap": mmap,
    }


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    """Print a Python warning without the line of source that raised it."""
    terminal.show_warning(message)


def main() -> None:
    """Run the command. An error that the user can mend is printed without a traceback."""
    warnings.showwarning = _show_warning
    try:
        app(prog_name="dali-cosmo")
    except (SpecError, DataError, OSError, ImportError, MemoryError) as error:
        terminal.show_error(error)
        sys.exit(1)
