"""Small cases for the tests of checkpoints, and the command with a signal that it sends itself at a chosen block."""

import os
import sys

import numpy as np

SENSOR = (
    '[observations]\nfile = "data.csv"\ncolumns = ["y"]\nh = ["x"]\nnoise = {}\n[output]\npicture = false\nfields = 3\n'
)
CASES = {
    "line": '[domain]\nbox = [[-2, 2]]\n[model]\ndrift = ["0.3 - x"]\nsigma = 0.8\nprior = "exp(-3*x**2)"\n'
    + SENSOR.format(0.07),
    "grid": '[domain]\nbox = [[-9, 9], [-7, 7]]\n[model]\ndrift = ["y - x/2", "-x - y"]\nsigma = [0.4, 0.5]\n'
    'prior = "exp(-3*(x**2 + y**2))"\n' + SENSOR.format(0.5) + "[solver]\ncells = [30, 24]\ndegree = 4\n",
    "mesh": '[domain]\npolygon = [[-2, -1], [2, -1], [2, 0.4], [-1, 1.5]]\n[model]\ndrift = ["y/4", "-x/3"]\n'
    'sigma = 0.6\nboundary = "absorbing"\nprior = "exp(-x**2)"\n'
    + SENSOR.format(0.5)
    + "[solver]\ncells = 900\ndegree = 2\n",
    "chain": '[model]\nrates = "rates.mtx"\nprior = "exp(-(x - 20000)**2/50)"\n'
    + SENSOR.format(0.5).replace('["x"]', '["(x - 20000)/10"]'),
    "switch": "[model]\nrates = [[-1, 1], [2, -2]]\n" + SENSOR.format(0.5),
}


def write_case(folder, kind, rows=24):
    folder.mkdir(exist_ok=True)
    (folder / "case.toml").write_text(CASES[kind])
    (folder / "data.csv").write_text("t,y\n" + "".join(f"{k / 8},{np.sin(k / 5) * 0.9:.3f}\n" for k in range(rows)))
    if kind == "chain":
        from scipy import io, sparse

        rates = sparse.diags_array([np.full(39_999, 8.0), np.full(39_999, 11.0)], offsets=[-1, 1])
        io.mmwrite(folder / "rates.mtx", rates)
    return folder / "case.toml"


def main(number, sweep, block, *arguments):
    """The last rank gets signal `number` in a block of the reported run's `sweep`, or while "writing" after it.

    Rank 0 lists its blocks.
    """
    from mpi4py import MPI

    from zakai.command.main import main
    from zakai.methods.moments import Moments
    from zakai.sweeps import sweep as sweeps
    from zakai.sweeps.restart import checkpoint

    checkpoint.SHARE, checkpoint.POLL, sweeps.BLOCK = np.inf, 0, 2**11
    add, comm, seen = Moments.add, MPI.COMM_WORLD, []

    def spy(self, part):
        seen.append(("forward" if part.future is None else "backward", self.sweep.final))
        if comm.rank == 0:
            print("block", *seen[-1], part.events.start, flush=True)
        if seen.count((sweep, True)) == int(block) and comm.rank == comm.size - 1:
            os.kill(os.getpid(), int(number))
        add(self, part)

    def write(*arguments, **keys):
        if sweep == "writing" and seen.count(("forward", True)) == int(block):
            os.kill(os.getpid(), int(number))
        write_array(*arguments, **keys)

    write_array, np.lib.format.write_array = np.lib.format.write_array, write
    Moments.add, sys.argv[1:] = spy, arguments
    main()


if __name__ == "__main__":
    main(*sys.argv[1:])
