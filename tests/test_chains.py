"""Chains against exact answers: past the range of doubles, stiff, large and long."""

import numpy as np
import pytest
from scipy import sparse, special, stats

import zakai
from ranks import on_ranks
from zakai.sweeps.chains import ChainSweep, WideSweep
from zakai.sweeps.control import Difference, converge
from zakai.sweeps.problem import Problem

FROZEN = zakai.Chain([[0, 0], [0, 0]], [0.5, 0.5])


def reference(log_matrix, prior, times, logs):
    """The filter, the smoother and the log-evidence, by the textbook recursions in logarithms."""
    steps = [log_matrix(gap) for gap in np.diff(times)]
    with np.errstate(divide="ignore"):
        p, q = [np.log(prior) + logs[0]], [np.zeros(len(prior))]
    for step, row in zip(steps, logs[1:]):
        p.append(np.logaddexp.reduce(p[-1][:, None] + step, 0) + row)
    for step, row in zip(steps[::-1], logs[:0:-1]):
        q.append(np.logaddexp.reduce(step + row + q[-1], 1))
    return special.softmax(p, 1), special.softmax(np.add(p, q[::-1]), 1), special.logsumexp(p[-1])


def agree(found, exact, within=1e-8):
    assert abs(found.filter.probabilities - exact[0]).max() < within
    assert abs(found.smoother.probabilities - exact[1]).max() < within
    assert found.log_evidence == pytest.approx(exact[2], abs=within, rel=1e-12)


def compare(model, log_matrix, prior, times, values, h, noise, within=1e-8):
    found = zakai.smooth(model, zakai.Samples(times, values, [list(h)], noise), tolerance=1e-5)
    logs = stats.norm.logpdf(np.array(values)[:, None], h, noise)
    agree(found, reference(log_matrix, prior, times, logs), within)
    return found


def two_states(up, down):
    def log_matrix(gap):
        moved = -np.expm1(-(up + down) * gap) / (up + down or 1)
        with np.errstate(divide="ignore"):
            stay = np.log1p(-up * moved) if down else -up * gap
            return np.array([[stay, np.log(up * moved)], [np.log(down * moved), np.log1p(-down * moved)]])

    return log_matrix


def births(count, rate):
    """The Poisson process, stopped at its last state, and its exact log-matrix."""
    rates = sparse.diags_array(np.full(count - 1, float(rate)), offsets=1)

    def log_matrix(gap):
        logs = stats.poisson.logpmf(np.arange(count + 200) - np.arange(count)[:, None], rate * gap)
        return np.c_[logs[:, : count - 1], special.logsumexp(logs[:, count - 1 :], 1)]

    return zakai.Chain(rates, zakai.Point(0)), log_matrix


@pytest.mark.parametrize(
    ("values", "noise"),
    [([0, 1, 1], 0.01), ([0] * 1000 + [1] * 1001, 0.1**0.5), ([0] * 1000 + [1] * 1000, 0.1**0.5), ([0, 0.99995], 0.01)],
)
def test_a_state_comes_back_from_thousands_of_e_folds(values, noise):
    compare(FROZEN, two_states(0, 0), [0.5, 0.5], np.arange(len(values)), values, [0, 1], noise)


def test_a_forbidden_jump_keeps_its_past_alive():
    values = [1] * 300 + [0] * 400 + [1] * 20
    model = zakai.Chain([[-0.3, 0.3], [0, 0]], [0.7, 0.3])
    found = compare(model, two_states(0.3, 0), [0.7, 0.3], np.arange(720) * 0.7, values, [0, 1], 0.3)
    assert found.filter.probabilities[100, 0] < 1e-200 and found.smoother.probabilities[100, 0] > 0.99


@pytest.mark.parametrize(("count", "gap", "level"), [(40, 1e-3, 15), (40, 1e-7, 30), (150, 1e-7, 140)])
def test_weak_data_pull_a_birth_chain_far_after_tiny_gaps(count, gap, level):
    model, log_matrix = births(count, 1.7)
    times, values = np.append(0, gap * (1 + 1e-6 * np.arange(120))), [0] + [level] * 120
    found = compare(model, log_matrix, np.eye(count)[0], times, values, np.arange(count), level / 12, 1e-6)
    assert found.smoother.mean[1, 0] > level / 2


def test_long_gaps_in_logarithms():
    model, times = zakai.Chain([[-900, 900], [0, 0]], [1, 0]), np.cumsum([0, 1.3, 0.77, 0.01, 0.01, 0.01, 2.1])
    compare(model, two_states(900, 0), [1, 0], times, [0, 0, 0, 0.4, 0.5, 0.499, 1], [0, 1], 0.01)


def test_a_path_on_a_frozen_chain():
    found = zakai.smooth(FROZEN, zakai.Path([0, 1, 2], [0, -2000, 1.25], [[0, 1]], 1.0))
    assert found.smoother.probabilities[:, 1] == pytest.approx(special.expit(0.25), abs=1e-9)


def test_impossible_data_are_refused_by_their_time():
    data = zakai.Samples([0, 1, 7.25], log_likelihood="log(where(x == seen, 1, 0))", columns={"seen": [0, 1, 0]})
    with pytest.raises(zakai.Refusal, match="7.25"):
        zakai.smooth(zakai.Chain([[-1, 1], [0, 0]]), data)


def drained(model, data):
    def solve(sweep):
        return [block.law for block in (*sweep.forward(keep=True), *sweep.backward())]

    return converge(Problem(model, data), zakai.Solver(), solve, lambda a, b: Difference(0.0))


def test_other_readers_get_plain_blocks_or_a_refusal():
    found = drained(FROZEN.replace(prior=[1, 0]), zakai.Samples([0, 1], [1, 0.5], [[0, 1]], 0.01))
    assert isinstance(found.sweep, WideSweep) and found.answer[-1].tolist() == [[1, 0], [1, 0]]
    with pytest.raises(zakai.Refusal, match="range of arithmetic"):
        drained(FROZEN, zakai.Samples([0, 1, 2], [0, 1, 1], [[0, 1]], 0.01))


def test_tails_that_underflow_harmlessly_stay_on_the_fast_path():
    times = np.arange(200.0)
    values = np.random.default_rng(1).normal(0.6 * times, 1)
    found = drained(births(200, 0.6)[0], zakai.Samples(times, values, "x", 1.0))
    assert type(found.sweep) is ChainSweep and found.sweep.flow.depth < 60 and found.sweep.doubt < 1e-9


def test_rates_from_1e_minus_6_to_1e9():
    rng = np.random.default_rng(2)
    pairs = (1e9, 3e8), (2e-6, 1e-6), (0.7, 40.0)  # three independent switches
    rates = np.zeros((1, 1))
    for up, down in pairs:
        rates = np.kron(rates, np.eye(2)) + np.kron(np.eye(len(rates)), [[-up, up], [down, -down]])

    def log_matrix(gap):
        a, b, c = (np.exp(two_states(*pair)(gap)) for pair in pairs)
        return np.log(np.kron(np.kron(a, b), c))

    for gaps in 10 ** rng.uniform(-10, 0, 60), 10 ** rng.uniform(0, 7, 60), np.full(60, 1e5):
        times, values = np.cumulative_sum(np.sort(gaps), include_initial=True), rng.uniform(0, 7, 61)
        compare(zakai.Chain(rates), log_matrix, np.full(8, 1 / 8), times, values, np.arange(8), 0.4)


def walk(count, values):
    rates = sparse.diags_array([np.full(count - 1, 4.0), np.full(count - 1, 9.0)], offsets=[-1, 1])
    data = zakai.Samples([0.5, 1.2, 2], count // 2 + np.array(values), "x", 1.5)
    found = zakai.smooth(zakai.Chain(rates, zakai.Point(count // 2), start=0), data, tolerance=1e-6)
    middle = slice(count // 2 - 80, count // 2 + 81)
    return found.filter.probabilities[:, middle], found.smoother.probabilities[:, middle], found.log_evidence


@pytest.mark.parametrize(("count", "ranks", "values"), [(200_000, 2, [-2, 3, 11]), (40_000, 1, [1, 70, 60])])
def test_a_large_sparse_walk(count, ranks, values):
    x = np.arange(-80, 81)
    logs = np.r_[np.zeros((1, 161)), stats.norm.logpdf(np.array(values)[:, None], x, 1.5)]

    def log_matrix(gap):
        steps = x - x[:, None]
        return np.log(special.iv(abs(steps), 12 * gap)) + steps * np.log(1.5) - 13 * gap

    exact = reference(log_matrix, 1.0 * (x == 0), [0, 0.5, 1.2, 2], logs)
    for found in on_ranks(ranks, walk, count, values) if ranks > 1 else [walk(count, values)]:
        assert abs(found[0] - exact[0][1:]).max() < 1e-8 and abs(found[1] - exact[1][1:]).max() < 1e-8
        assert found[2] == pytest.approx(exact[2], abs=1e-8)


def test_a_million_observations():
    """The data repeat, so the evidence grows by the same amount in each period, and far rows mirror near ones."""
    period, count = np.random.default_rng(3).normal(0.5, 1, 50), 1_000_000
    model = zakai.Chain([[-0.8, 0.8], [1.9, -1.9]], [0.2, 0.8])
    found = zakai.smooth(model, zakai.Samples(np.arange(count) / 4, np.resize(period, count), [[0, 1]], 0.6))
    logs = stats.norm.logpdf(np.resize(period, 200)[:, None], [0, 1], 0.6)
    short, long = (reference(two_states(0.8, 1.9), [0.2, 0.8], np.arange(n) / 4, logs[:n]) for n in (150, 200))
    assert found.log_evidence == pytest.approx(long[2] + (long[2] - short[2]) * (count - 200) / 50, rel=1e-11)
    for law, exact in (found.filter, long[0]), (found.smoother, long[1]):
        assert abs(law.probabilities[np.r_[:100, -100:0]] - exact).max() < 1e-10
        assert abs(law.probabilities[700_000:700_050] - exact[100:150]).max() < 1e-10
