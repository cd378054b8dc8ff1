"""Time the smoother of a chain beside hmmlearn's forward and backward passes, in CPU seconds on one core.

The peer is installed into .peers on first use. It gets its faster recursion, with scaling, and computes less: neither
the filter, nor residuals, nor a bound on its error. Each time includes the exponential of the rates.
"""

import sys
from functools import partial

import numpy as np
from measure import execute, install, least, report, report_race

PACKAGES = "hmmlearn==0.3.3 scikit-learn==1.10.0 joblib==1.6.0 cloudpickle==3.1.3 threadpoolctl==3.8.0 narwhals==2.31.0"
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


def main():
    for states, rows in ROWS.items():
        (a, found), (b, wanted) = (least(partial(method, *case(states))) for method in (ours, theirs))
        name = f"{states:,} states, {rows:,} rows"
        whole = (execute(sys.executable, __file__, method, states).seconds for method in ("ours", "theirs"))
        report_race(f"{name}, solve alone", a, b, "`hmmlearn`", 2)
        report_race(f"{name}, whole process", *whole, "`hmmlearn`", 2)
        apart = (
            f"{abs(found[1] - wanted[1]).max():.1g} in a probability, {abs(found[0] - wanted[0]):.1g} in log-evidence"
        )
        report(f"{name}, largest difference", apart, "`hmmlearn`")


if __name__ == "__main__":
    install(*PACKAGES.split())
    {"ours": ours, "theirs": theirs}[sys.argv[1]](*case(int(sys.argv[2]))) if sys.argv[1:] else main()
