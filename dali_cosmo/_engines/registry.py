"""The engines, by the names that the loader's option `engine` takes."""

from dali_cosmo._engines.dali.engine import DaliEngine
from dali_cosmo._engines.engine import Engine
from dali_cosmo._engines.fused.engine import FusedEngine

ENGINES: list[type[Engine]] = [
    DaliEngine,
    FusedEngine,
]


def find_engine(name: str) -> type[Engine]:
    """Find the engine of this name. The ValueError's text is to follow the option's name."""
    for engine in ENGINES:
        if engine.name == name:
            return engine
    choices = " or ".join(repr(engine.name) for engine in ENGINES)
    raise ValueError(f"should be {choices}, but is {name!r:.60}.")
