"""The filter of a stream, against exact answers and against the batch."""

import numpy as np
import pytest
from scipy import special

import zakai
from ranks import on_ranks
from zakai.operators.layout import first_layout
from zakai.operators.transfer import thinned, transfer
from zakai.sweeps.sweep import Sweep

PULLED = zakai.Linear(-0.7, 0.9, 1.3, 0.4, 0.2, 0.5, offset=0.3)
SPRING = zakai.Linear([[0, 1], [-2, -0.5]], [0.3, 0.6], [1, 0], 0.3, [1, 0], 0.2)


def distance(law, exact, rows=slice(None)):
    mean, sd = exact.mean[rows], exact.sd[rows]
    return (np.maximum(abs(law.mean - mean), abs(law.sd - sd)) / np.maximum(sd, 1e-30)).max()


def follow(linear, box, data, **options):
    """The stream, and its worst error in any law and in the evidence."""
    stream, exact = (
        zakai.Filter(linear.model(box), data.with_rows([], None, {}, data.clock), **options),
        linear.filter(data),
    )
    errors = []
    for k, row in enumerate(zip(data.times, data.values)):
        law = stream.update(*row)
        if stream.lag:
            so_far = data.with_rows(data.times[: k + 1], data.values[: k + 1], {}, data.clock)
            errors.append(distance(law, linear.smooth(so_far).law, slice(-stream.lag - 1, None)))
        else:
            errors.append(distance(law, exact.law, slice(k, k + 1)))
    return stream, max(*errors, abs(stream.log_evidence - exact.log_evidence) / len(errors) ** 0.5)


@pytest.mark.parametrize(("lag", "tolerance"), [(0, 1e-2), (0, 1e-7), (4, 1e-4)])
def test_samples_with_uneven_gaps_missing_rows_and_an_outlier(lag, tolerance):
    times = np.cumsum(10 ** np.random.default_rng(0).uniform(-5, 1, 50))
    values = PULLED.simulate(times, seed=1)[1].values
    values[[3, 20, 21]], values[35] = np.nan, values[34] + 6
    stream, error = follow(PULLED, [[-4, 4]], PULLED.samples(times, values), lag=lag, tolerance=tolerance)
    assert error < tolerance and stream.error_estimate < tolerance


@pytest.mark.parametrize("lag", [0, 2])
def test_a_path_from_a_point(lag):
    linear = zakai.Linear(-0.7, 0.9, 1.3, 0.4, 0.2, 0)
    data = linear.simulate(np.arange(40) / 10, seed=2, kind="path")[1]
    assert follow(linear, [[-4, 4]], data, lag=lag, tolerance=1e-3)[1] < 1e-3


def test_a_filter_that_never_forgets_is_pulled_out_of_its_box():
    linear, times = zakai.Linear(0, 1e-3, 1, 2, 0, 1), np.arange(100) / 10
    values = np.where(times < 3, -1, 9) + np.random.default_rng(3).normal(0, 2, 100)
    assert follow(linear, [[-4, 4]], linear.samples(times, values))[1] < 1e-2


def test_the_cost_of_a_row_does_not_grow_as_the_law_travels(monkeypatch):
    linear, work, forward = zakai.Linear(0, 0.9, 1.3, 0.4, 0.2, 0.5, offset=0.8), np.zeros(4), Sweep.forward

    def counted(sweep, *arguments, **keys):
        work[int(sweep.problem.finish // 10)] += sweep.space.size * len(sweep.timeline)
        return forward(sweep, *arguments, **keys)

    monkeypatch.setattr(Sweep, "forward", counted)
    stream, error = follow(linear, [[-4, 4]], linear.simulate(np.arange(200) / 5, seed=4)[1])
    assert error < 1e-2 and stream.law.mean[0, 0] > 20 and work[3] < 2 * work[1]


def test_a_fixed_resolution_stays_and_its_error_is_estimated():
    data = PULLED.simulate(np.arange(20) / 5, seed=5)[1]
    stream, _ = follow(PULLED, [[-5, 5]], data, solver=zakai.Solver(cells=20, degree=3))
    error = distance(stream.law, PULLED.filter(data).law, slice(-1, None))
    assert stream.unknowns == 61 and error / 2 < stream.error_estimate < 30 * error


def test_a_prediction_changes_nothing_and_first_rows_may_come_at_once():
    data = PULLED.simulate(np.arange(40) / 5, seed=6)[1]
    stream = zakai.Filter(PULLED.model([[-4, 4]]), PULLED.samples(data.times[:39], data.values[:39]), lag=1)
    exact = PULLED.filter(PULLED.samples(data.times[:39], data.values[:39]), [8, 30])
    assert distance(stream.predict([30, 8]), exact.law, slice(-2, None)) < 1e-2
    assert distance(stream.update(7.8, data.values[39]), PULLED.smooth(data).law, slice(-2, None)) < 1e-2
    function = stream.law.function(7.6)
    assert function.x.array.max() == pytest.approx((2 * np.pi) ** -0.5 / stream.law.sd[0, 0], rel=0.05)


def test_dates_columns_shared_times_and_a_model_that_varies():
    model = zakai.Diffusion([[-4, 4]], ["push - x + sin(2*t)/2"], 0.7, "exp(-x**2)")
    minutes, rng = np.array([0, 20, 20, *range(45, 200, 25), 195]), np.random.default_rng(7)
    dates, values = np.datetime64("2024-03-01T10:00") + minutes.astype("m8[m]"), rng.normal(0, 1, len(minutes))
    columns = {"push": rng.normal(0, 1, len(minutes)), "grade": rng.choice(["A", "B"], len(minutes))}
    sensor = {"h": "x", "noise": zakai.By("grade", {"A": 0.3, "B": 0.9}), "degrees_of_freedom": 4, "time_unit": "hour"}
    wanted = {"right": "x > 0.5"}
    exact = zakai.smooth(
        model, zakai.Samples(dates, values, columns=columns, **sensor), expectations=wanted, tolerance=1e-3
    )
    stream = zakai.Filter(model, zakai.Samples(**sensor), lag=2, expectations=wanted)
    for date, value, push, grade in zip(dates, values, *columns.values()):
        law = stream.update(date, value, push=push, grade=grade)
    assert distance(law, exact.law, slice(-3, None)) < 1e-2 and law.table()["t"][-1] == dates[-1]
    assert law.columns["right"] == pytest.approx(exact.law.columns["right"][-3:], abs=5e-3)
    assert stream.log_evidence == pytest.approx(exact.log_evidence, abs=0.02)


def test_a_row_that_raises_is_forgotten():
    sensor = zakai.Samples(log_likelihood="log(where(x == seen, 0.5, 0))")
    stream = zakai.Filter(zakai.Chain([[-1, 1], [0, 0]], [0.5, 0.5]), sensor)
    for time in range(30):
        stream.update(time, seen=time >= 1)
    with pytest.raises(zakai.Refusal, match="29.25"):
        stream.update(29.25, seen=0)
    for arguments, keys, cause in [
        ((3,), {"seen": 1}, "comes before"),
        ((31, 0.5), {"seen": 1}, "0 values"),
        ((31,), {"sene": 1}, "did you mean 'seen'"),
        ((31,), {}, "'seen' is missing"),
    ]:
        with pytest.raises(zakai.InputError, match=cause):
            stream.update(*arguments, **keys)
    assert stream.update(29.1, seen=1).probabilities.tolist() == [[0, 1]]
    assert stream.log_evidence == pytest.approx(32 * np.log(0.5) + np.log(1 - np.exp(-1)), abs=1e-10)


def test_a_chain_matches_the_batch():
    model, rng = zakai.Chain([[-1, 0.7, 0.3], [2, -2, 0], [0, 0.4, -0.4]]), np.random.default_rng(8)
    times, values = np.cumsum(rng.exponential(0.3, 40)), rng.uniform(0, 2, 40)
    for kind, within in (zakai.Samples, 1e-10), (zakai.Path, 1e-2):
        exact = zakai.smooth(model, kind(times, values, "x", 0.6), tolerance=1e-5)
        stream = zakai.Filter(model, kind(h="x", noise=0.6), lag=3)
        laws = [stream.update(*row).probabilities for row in zip(times, values)]
        assert abs([law[-1] for law in laws] - exact.filter.probabilities).max() < within
        assert abs(laws[-1] - exact.law.probabilities[-4:]).max() < within
        assert stream.log_evidence == pytest.approx(exact.log_evidence, abs=within * 40**0.5)


def test_a_state_comes_back_from_thousands_of_e_folds():
    stream = zakai.Filter(zakai.Chain([[0, 0], [0, 0]]), zakai.Samples(h="x", noise=0.1))
    values = np.array([0] * 40 + [1] * 40 + [0.51])
    found = [stream.update(*row).probabilities[0, 1] for row in enumerate(values)]
    assert found == pytest.approx(special.expit(np.cumsum(100 * values - 50)), abs=1e-9)


def plane():
    """On a grid that is shared and has windows; and between absorbing walls, on a mesh that an outlier refines."""
    data = SPRING.simulate(np.arange(26) / 5, seed=9)[1]
    stream, error = follow(SPRING, [[-5, 5], [-5, 5]], data, tolerance=3e-3)
    model = zakai.Diffusion(
        zakai.Polygon([[-2, -1], [2, -1], [2, 0.4], [-1, 1.5]]),
        ["y/4", "-x/3"],
        0.6,
        "exp(-x**2)",
        boundary="absorbing",
    )
    times = np.arange(20) / 8
    values, noise = np.where(np.isin(times, [0.5, 2]), np.nan, np.sin(times)), np.where(times < 2.2, 0.5, 0.08)
    exact = zakai.filter(model, zakai.Samples(times, values, "x", "s", columns={"s": noise}), tolerance=3e-3)
    walled = zakai.Filter(model, zakai.Samples(h="x", noise="s"))
    errors = [distance(walled.update(times[k], values[k], s=noise[k]), exact.law, slice(k, k + 1)) for k in range(20)]
    return stream.unknowns, error, max(errors), abs(walled.log_evidence - exact.log_evidence)


def test_the_plane_on_two_ranks():
    for unknowns, *errors in on_ranks(2, plane):
        assert unknowns > 3000 and np.less(errors, [3e-3, 1e-2, 2e-2]).all()


def test_a_measure_keeps_its_moments_on_thinned_cells():
    from mpi4py import MPI

    model = zakai.Diffusion([[-30, 9], [-4, 40]], prior="exp(-2*(x - 1)**2 - (y - x)**2)")
    layout = first_layout(model, zakai.Solver(cells=[60, 50]), MPI.COMM_SELF)
    old = layout.space(5)
    weights = old.law(model.prior, {})
    new = thinned(layout, old, weights).space(4)
    moments = [
        np.vstack([s.nodes**k for k in range(3)]) @ w for s, w in ((old, weights), (new, transfer(weights, old, new)))
    ]
    assert new.size < old.size / 4 and moments[1] == pytest.approx(moments[0], abs=1e-10)
