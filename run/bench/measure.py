"""What the benchmarks share: their lines of output, case files, timed processes and the peers' packages."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PEERS = ROOT / ".peers"


def report(work: str, figure: str, beside: str = "", target: str = "", met: bool = True) -> None:
    """Print `work; beside ...; target ...: figure`, which `all` turns into a row of its table."""
    what = work + f"; beside {beside}" * bool(beside) + f"; target {target}" * bool(target)
    print(f"{what}: {figure}{'' if met else ', **missed**'}", flush=True)


def report_race(work: str, ours: float, theirs: float, beside: str, target: float = 0, note: str = "") -> None:
    """How many times faster we are."""
    ratio = theirs / ours
    figure = f"{ratio:,.{0 if ratio >= 20 else 2}f}x ({ours:.3g} s against {theirs:.3g} s{note and '; ' + note})"
    report(work, figure, beside, f"{target:g}x" if target else "", ratio >= target)


def install(*packages: str) -> None:
    """Put pinned peers in .peers, apart from the product's environment, and on this process's path."""
    wanted = [p for p in packages if not (PEERS / f"{p.replace('-', '_').replace('==', '-')}.dist-info").exists()]
    if wanted:
        pip = [sys.executable, "-m", "pip", "install", "-q", "--upgrade", "--no-deps", "--target", PEERS]
        subprocess.run([*pip, *wanted], check=True)
    sys.path.append(str(PEERS))


def write_case(path: Path, tables: dict) -> Path:
    def toml(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key} = {toml(entry)}" for key, entry in value.items()) + "}"
        return json.dumps(value)

    path.write_text("".join(f"{name} = {toml(table)}\n" for name, table in tables.items()))
    return path


def least(job, repeats: int = 2):
    """The least CPU seconds of some calls, and the last result."""
    spans = []
    for _ in range(repeats):
        began, found = time.process_time(), job()
        spans.append(time.process_time() - began)
    return min(spans), found


@dataclass(frozen=True, order=True)
class Process:
    """A finished process. Its `seconds` are CPU time, summed over its threads and children."""

    seconds: float
    megabytes: float
    status: int
    output: str


def execute(*command, limit: int = 0) -> Process:
    """Run a command. With a `limit` in CPU seconds it is killed there, and may fail; without one it must succeed."""
    with tempfile.TemporaryFile("w+") as output:
        child = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
        if limit:
            resource.prlimit(child.pid, resource.RLIMIT_CPU, (limit, limit))
        _, status, used = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        done = Process(used.ru_utime + used.ru_stime, used.ru_maxrss / 1024, child.returncode, output.read())
    if done.status and not limit:
        raise RuntimeError(f"{child.args} ended with status {done.status}:\n{done.output}")
    return done


def best(*command) -> Process:
    """The faster of two runs; the first fills the caches."""
    return min(execute(*command), execute(*command))
