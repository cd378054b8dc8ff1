"""Every example case runs, and so does every Python block of the manual."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
CASES = sorted(ROOT.glob("run/cases/*.toml"))
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def run(command, folder):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_a_case_runs_by_its_second_line(case, tmp_path):
    about, line = case.read_text("utf-8").splitlines()[:2]
    assert about.startswith("# ") and re.match(rf"# zakai \w+ {re.escape(case.name)}", line)
    done = run([*shlex.split(line[2:]), "--out", tmp_path], case.parent)
    assert "Warning" not in done.stderr
    files = json.loads((tmp_path / "summary.json").read_text("utf-8"))["files"]
    assert any(name.endswith(".png") for name in files)
    assert all((tmp_path / name).stat().st_size for name in files)


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=lambda page: page.stem)
def test_the_blocks_of_a_page_run_in_order(page, tmp_path):
    text, script = page.read_text("utf-8"), ""
    for block in BLOCK.finditer(text):  # padded, so that a traceback gives the page's own line numbers
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + block[1]
    (tmp_path / "page.py").write_text(script, "utf-8")
    (tmp_path / "empty").mkdir()
    run([sys.executable, tmp_path / "page.py"], tmp_path / "empty")


def test_links_lead_to_files_and_headings():
    def leads(file, anchor):
        if not anchor or not file.exists():
            return file.exists()
        headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.MULTILINE)
        return anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [
        (page, page.parent / (file or page.name), anchor)
        for page in PAGES
        for file, anchor in re.findall(r"\]\(([\w./-]+\.\w+)?(?:#([\w-]+))?\)", BLOCK.sub("", page.read_text("utf-8")))
    ]
    broken = {f"{page.name}: {file.name}#{anchor}" for page, file, anchor in links if not leads(file, anchor)}
    assert links and not broken, sorted(broken)
