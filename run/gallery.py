"""Rebuild the pictures in docs/gallery/ from the examples in run/cases/.

run/env python run/gallery.py [NAME...]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import convergence
import zakai
from zakai.methods.pictures import maps, plots

CASES, GALLERY = Path(__file__).parent / "cases", Path(__file__).parents[1] / "docs/gallery"
WIDTH, BYTES = 1100, 150_000  # the most for one picture
PICTURES = {
    "lake": "smooth",
    "maze": "paths",
    "body": "eigen",
    "dual_well": "dual",
    "forgetting": "stability",
    "track": "map",
}  # by case


def from_case(name, folder):
    case = CASES / f"{name}.toml"
    zakai.run_case(case.read_text("utf-8").splitlines()[1].split()[2], case, folder)
    return [folder / f"{PICTURES[name]}.png"]


def from_study(name, folder):
    plots.save(convergence.study, folder / "study.png", {})
    return [folder / "study.png"]


def animation(name, folder):
    """A frame for each row of a filter in the plane, with the state that made its data."""
    case = zakai.Case(CASES / f"{name}.toml")
    law, keys = zakai.filter(case.model, case.observations, fields=1000).filter, case.table("simulate")
    truth = zakai.simulate(case.model, case.sensor, keys["horizon"], keys["step"], case.seed)
    if not np.allclose(truth.observations.values, case.observations.values):
        sys.exit(f"{name}.csv is not what `zakai simulate {name}.toml` gives; write it again")
    sketch = law.sketch(law.rows)

    def frame(row):
        page = plots.figure(3.8, 3.2)
        ax = page.add_axes((0.15, 0.14, 0.82, 0.76))
        maps.density(ax, sketch, sketch.values[row], law.mean[row : row + 1], law.mean[:0])
        ax.lines[0].set_label("")
        ax.lines[-1].set_label("mean")
        ax.plot(*truth.states[row], "k+", markersize=8, label="true state")
        ax.set(title=f"Filter at t = {law.times[row]:.1f}", xlim=(-2.4, 2.4), ylim=(-2.6, 2.6))
        ax.legend(loc="lower right", bbox_to_anchor=(1.04, 0.98), ncols=2, handletextpad=0, columnspacing=0.5)
        return page

    for row in law.rows:
        plots.save(lambda row=row: frame(row), folder / f"{row}.png", {})
    return [folder / f"{row}.png" for row in law.rows]


def publish(files, target):
    """Write one picture, or several as an animated PNG, in as many colours as the size allows."""
    frames = [Image.open(file).convert("RGB") for file in files]
    for frame in frames:
        frame.thumbnail((WIDTH, WIDTH), Image.Resampling.LANCZOS)
    whole = Image.fromarray(np.vstack(frames))
    for colours in None, 256, 128, 64, 32:
        strip = whole.quantize(colours, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE) if colours else whole
        width, height = frames[0].size
        first, *rest = (strip.crop((0, top, width, top + height)) for top in range(0, strip.height, height))
        first.save(target, optimize=True, save_all=bool(rest), append_images=rest, duration=200)
        if target.stat().st_size < BYTES:
            return print(f"{target}: {target.stat().st_size // 1000} kB")
    sys.exit(f"{target} is over {BYTES} bytes; draw it smaller")


if __name__ == "__main__":
    makers = {"convergence": from_study, "bimodal": animation} | dict.fromkeys(PICTURES, from_case)
    if not set(sys.argv[1:]) <= set(makers):
        sys.exit(f"usage: run/gallery.py [NAME...], with names among {', '.join(makers)}")
    GALLERY.mkdir(exist_ok=True)
    for name in sys.argv[1:] or makers:
        with tempfile.TemporaryDirectory() as folder:
            publish(makers[name](name, Path(folder)), GALLERY / f"{name}.png")
