"""The ways in which a run fails."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. The message names the cause and the remedy; the command exits with 2."""


class Refusal(RuntimeError):
    """No trustworthy answer. The message names the time or cause, and the remedy; the command exits with 3."""


class Terminated(SystemExit):
    """SIGTERM has ended a run, which has saved its progress."""

    STATUS = 143

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.code = self.STATUS


def suggest(name: str, known: Iterable[str]) -> str:
    """The remedy for an unknown name: its nearest known one, or else the list."""
    known = sorted(known)
    near = get_close_matches(name, known, n=1)
    return f"did you mean '{near[0]}'?" if near else f"choose from {', '.join(known[:30]) or 'nothing: there are none'}"
