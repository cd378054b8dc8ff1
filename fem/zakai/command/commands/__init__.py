"""One module for each command, found by its name.

A module's docstring is its help, with the first line as its summary. `run(case, report)` is collective: it takes what
it needs from the `Case` and writes to the `Report`. `KEYS`, if there is one, adds keys to the case file, as
{table: {key: kind}} with the kinds of `schema`. `GIVES` lists the requests under [output] that the command meets; the
user is told of any other. Import anything heavy inside `run`: `zakai --help` loads every module.
"""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType


@cache
def commands() -> dict[str, ModuleType]:
    return {module.name: import_module(f"{__name__}.{module.name}") for module in iter_modules(__path__)}


def givers(key: str) -> list[str]:
    """The commands that meet a request under [output]; none for a key that is only a setting."""
    return [name for name, module in commands().items() if key in getattr(module, "GIVES", ())]
