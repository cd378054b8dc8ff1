"""Reductions, and failures that reach every rank. Everything here is collective."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
from mpi4py import MPI


def total(comm: MPI.Comm, values: Any, op: MPI.Op = MPI.SUM) -> Any:
    """The sum of a number or an array over the ranks."""
    if comm.size == 1:
        return values
    result = np.array(values, dtype=float, order="C")
    comm.Allreduce(MPI.IN_PLACE, result, op)
    return result[()]


def largest(comm: MPI.Comm, values: Any) -> Any:
    """The entrywise maximum of a number or an array over the ranks."""
    return total(comm, values, MPI.MAX)


def joined(comm: MPI.Comm, values: np.ndarray) -> np.ndarray:
    """The ranks' parts of an array joined along its last axis, on every rank. On one rank it is not a copy."""
    return values if comm.size == 1 else np.concatenate(comm.allgather(values), axis=-1)


def offset(comm: MPI.Comm, count: int) -> int:
    """The sum of a count over the lower ranks."""
    return cast(MPI.Intracomm, comm).exscan(count) or 0


@contextmanager
def together(comm: MPI.Comm) -> Iterator[None]:
    """Raise on every rank what the block raises on any. The block itself must not communicate."""
    if comm.size == 1:
        yield
        return
    failure: Exception | None = None
    try:
        yield
    except Exception as error:
        failure = error
    first = comm.allreduce(comm.size if failure is None else comm.rank, MPI.MIN)
    if first < comm.size:
        shared = comm.bcast(failure, first)
        raise failure if failure is not None and comm.rank == first else shared


def on_root[T](comm: MPI.Comm, job: Callable[[], T]) -> T:
    """Do a job on rank 0 and hand its result, or its failure, to every rank."""
    with together(comm):
        result = job() if comm.rank == 0 else None
    return comm.bcast(result) if comm.size > 1 else result  # type: ignore[return-value]
