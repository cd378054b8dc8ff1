"""Run benchmarks in turn, and put the lines that each prints between its two marks in docs/benchmarks.md."""

import os
import platform
import re
import subprocess
import sys
import time
from pathlib import Path

from measure import ROOT

PAGE = ROOT / "docs/benchmarks.md"
LINE = re.compile(r"(.+?)(?:; beside (.+?))?(?:; target (.+?))?: ([^:]+)")


def machine() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{name[1] if name else platform.machine()}, {len(os.sched_getaffinity(0))} logical cores"


def rewrite(page: str, name: str, lines: list[str], caption: str) -> str:
    """The page with one benchmark's table replaced. Columns that no row uses are left out."""
    rows = [found.groups("") for found in map(LINE.fullmatch, lines) if found]
    columns = [
        column for column in zip(("Work", "Beside", "Target", "Measured"), 4 * ["---"], *rows) if any(column[2:])
    ]
    table = "".join(f"| {' | '.join(row)} |\n" for row in zip(*columns))
    before, mark, rest = page.partition(f"<!-- {name} -->\n")
    return f"{before}{mark}\n{table}\n{caption}\n\n{rest[rest.index('<!-- end -->') :]}"


def measure(name: str) -> bool:
    """Run one benchmark, and say whether it finished. If not, its table holds the rows that it reached."""
    began, lines = time.monotonic(), []
    with subprocess.Popen(
        [sys.executable, "-u", ROOT / f"run/bench/{name}.py"], stdout=subprocess.PIPE, text=True
    ) as run:
        for line in run.stdout:
            print(line, end="", flush=True)
            lines.append(line.strip())
    if run.returncode:
        lines.append(f"the rest: **failed with status {run.returncode}**")
    caption = f"`run/bench/all {name}` took {time.monotonic() - began:.0f} s on {machine()}."
    print(caption, flush=True)
    PAGE.write_text(rewrite(PAGE.read_text(), name, lines, caption))
    return not run.returncode


if __name__ == "__main__":
    known = re.findall(r"<!-- (?!end)(\w+) -->", PAGE.read_text())
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"unknown benchmark {min(unknown)!r}; usage: run/bench/all [{' '.join(known)}]")
    finished = [measure(name) for name in sys.argv[1:] or known]
    sys.exit(not all(finished))
