"""A progress bar for long work."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Sequence

from mpi4py import MPI

PATIENCE = 2.0  # seconds before a bar appears


def progress[T](items: Sequence[T], label: str, shown: bool) -> Iterator[T]:
    """The items, with a bar on rank 0 once they prove slow. A log, or mpirun, gets a plain line now and then."""
    began = time.monotonic()
    for done, item in enumerate(items):
        if shown and MPI.COMM_WORLD.rank == 0 and time.monotonic() - began > PATIENCE:
            yield from _bar(items, done, label, began)
            return
        yield item


def _bar[T](items: Sequence[T], done: int, label: str, began: float) -> Iterator[T]:
    from tqdm import tqdm

    if sys.stderr.isatty():
        yield from tqdm(items[done:], label, len(items), leave=False, initial=done, unit="block")
        return
    due = began + 5 * PATIENCE
    for count, item in enumerate(items[done:], done):
        if (now := time.monotonic()) > due:
            print(
                tqdm.format_meter(count, len(items), now - began, 79, label, True, "block"), file=sys.stderr, flush=True
            )
            due = now + 15 * PATIENCE
        yield item
