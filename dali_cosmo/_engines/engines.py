"""The engines, by the names that the option `engine` takes."""

from dali_cosmo._engines.dali.engine import DaliEngine
from dali_cosmo._engines.engine import Engine
from dali_cosmo._engines.fused.engine import FusedEngine

ENGINES: list[type[Engine]] = [
    DaliEngine,
    FusedEngine,
]


def engine_called(name: str) -> type[Engine]:
    for engine in (each for each in ENGINES if each.name == name):
        return engine
    raise ValueError(
        f"should be {' or '.join(repr(e.name) for e in ENGINES)}, but is {name!r:.60}."
    )
