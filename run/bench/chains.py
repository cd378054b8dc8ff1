"""Time the smoother of a chain beside hmmlearn's forward and backward passes, in CPU seconds on one core.

The peer is installed into .peers on first use. It gets its faster recursion, with scaling, and computes less: neither
the filter, nor residuals, nor a bound on its error. Each time includes the exponential of the rates.
"""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

PEERS = Path(__file__).resolve().parents[2] / ".peers"
PACKAGES = "hmmlearn", "scikit-learn", "joblib", "cloudpickle", "threadpoolctl", "narwhals"
ROWS = {4: 1_000_000, 100: 50_000, 1000: 2000}
GAP, NOISE = 0.25, 0.6


def case(states):
    """Dense random rates, a level for each state, and data from a chain that jumps about once in ten rows."""
    rng, rows = np.random.default_rng(states), ROWS[states]
    rates = rng.exponential(0.4 / states, (states, states))
    rates -= np.diag(rates.sum(1))
    levels = np.linspace(0, states**0.5, states)
    path = rng.integers(states, size=rows + 1)[np.cumsum(rng.random(rows) < 0.1)]
    return rates, levels, rng.normal(levels[path], NOISE)


def ours(rates, levels, values):
    import zakai

    found = zakai.smooth(zakai.Chain(rates), zakai.Samples(GAP * np.arange(len(values)), values, [levels], NOISE))
    return found.log_evidence, found.smoother.probabilities


def theirs(rates, levels, values):
    from hmmlearn.hmm import GaussianHMM
    from scipy.linalg import expm

    model, ones = GaussianHMM(len(rates), "diag", implementation="scaling"), np.ones(len(rates))
    model.startprob_, model.transmat_ = ones / len(rates), expm(GAP * rates)
    model.means_, model.covars_ = levels[:, None], NOISE**2 * ones[:, None]
    return model.score_samples(values[:, None])


def warm(method, problem):
    times = []
    for _ in range(3):
        began, found = time.process_time(), method(*problem)
        times.append(time.process_time() - began)
    return min(times), found


def whole(method, states):
    began = sum(os.times()[2:4])
    subprocess.run([sys.executable, __file__, method.__name__, str(states)], check=True)
    return sum(os.times()[2:4]) - began


def main():
    if not (PEERS / "hmmlearn").exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--target", PEERS, "--no-deps", *PACKAGES], check=True
        )
    for states, rows in ROWS.items():
        (a, found), (b, wanted) = (warm(method, case(states)) for method in (ours, theirs))
        name = f"{states:,} states, {rows:,} rows"
        for label, (us, them) in ("solve alone", (a, b)), ("whole process", (whole(m, states) for m in (ours, theirs))):
            print(f"{name}, {label}: {them / us:.1f}x hmmlearn ({us:.2f} s against {them:.2f} s)")
        print(f"{name}, largest difference in a probability: {abs(found[1] - wanted[1]).max():.1g}")
        print(f"{name}, difference in log-evidence: {abs(found[0] - wanted[0]):.1g}", flush=True)


if __name__ == "__main__":
    sys.path.append(str(PEERS))
    {"ours": ours, "theirs": theirs}[sys.argv[1]](*case(int(sys.argv[2]))) if sys.argv[1:] else main()
