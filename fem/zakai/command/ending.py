"""End every rank of the command, with one message if it failed."""

import ctypes
import os
import sys
import time
import traceback
from typing import NoReturn

from mpi4py import MPI

from zakai.errors import InputError, Refusal, Terminated

PATIENCE = 3.0  # seconds for which a failed rank waits for the others to fail too


def leave(status: int) -> NoReturn:
    """Exit without taking the interpreter apart, which is slow. Collective."""
    petsc = sys.modules.get("petsc4py.PETSc")
    if petsc and not status and petsc.Options().hasName("log_view"):
        sys.exit(0)  # PETSc prints its log as it finalises
    sys.stdout.flush()
    sys.stderr.flush()
    parallel = MPI.COMM_WORLD.size > 1
    MPI.Finalize()
    if parallel:  # unless C's exit handlers run, mpirun kills the slower ranks and reports that signal
        ctypes.CDLL(None).exit(status)
    os._exit(status)


def fail(error: BaseException, comm: MPI.Comm, debug: bool) -> NoReturn:
    """Report an error that this rank, and perhaps no other, has met. Nothing else may use `comm`."""
    status, message = _explain(error)
    if debug:
        traceback.print_exception(error)
    notices = [comm.isend(status, rank) for rank in range(comm.size) if rank != comm.rank]
    failed, deadline, source = {comm.rank: status}, time.monotonic() + PATIENCE, MPI.Status()
    while len(failed) < comm.size and time.monotonic() < deadline:
        if comm.iprobe(status=source):
            failed[source.source] = comm.recv(source=source.source)
        else:
            time.sleep(0.002)
    if len(failed) == comm.size:
        MPI.Request.waitall(notices)
        if comm.rank == 0:
            print(f"zakai: {message}", file=sys.stderr, flush=True)
        leave(failed[0])
    if comm.rank != min(failed):
        time.sleep(2 * PATIENCE)  # the first rank to have failed speaks, and ends this one
    print(f"zakai: rank {comm.rank}: {message}", file=sys.stderr, flush=True)
    time.sleep(0.3)  # an abort can overtake the message
    MPI.COMM_WORLD.Abort(status)


def _explain(error: BaseException) -> tuple[int, str]:
    match error:
        case InputError():
            return 2, str(error)
        case Refusal():
            return 3, str(error)
        case Terminated():
            return error.STATUS, str(error)
        case KeyboardInterrupt():
            return 130, "interrupted; --resume continues a long run"
        case MemoryError():
            return 3, "out of memory; lower solver.memory, raise solver.tolerance, or use more machines"
        case OSError():
            return 3, f"{error}; check the space on the disk and the rights to --out, then run again"
    return 3, f"internal error, {type(error).__name__}: {error}; please report it, with the output of --debug"
