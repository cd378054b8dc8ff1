"""Run a test's function on several ranks."""

import importlib
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path


def on_ranks(count, function, *arguments, seconds=240):
    """Each rank's result of a module-level function, under mpirun."""
    with tempfile.TemporaryDirectory() as folder:
        job = Path(folder, "job")
        job.write_bytes(pickle.dumps((function.__module__, function.__name__, arguments)))
        subprocess.run(["mpirun", "-n", str(count), sys.executable, __file__, job], check=True, timeout=seconds)
        return pickle.loads(job.read_bytes())


if __name__ == "__main__":
    import traceback

    from mpi4py import MPI

    sys.path.append(str(Path(__file__).parents[1] / "run"))  # as pytest does
    job = Path(sys.argv[1])
    module, name, arguments = pickle.loads(job.read_bytes())
    try:
        results = MPI.COMM_WORLD.gather(getattr(importlib.import_module(module), name)(*arguments))
    except BaseException:
        traceback.print_exc()
        MPI.COMM_WORLD.Abort(1)
    if MPI.COMM_WORLD.rank == 0:
        job.write_bytes(pickle.dumps(results))
