"""Numbers, formulas and callables give the same fields."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zakai import By, InputError
from zakai.descriptions.field import Field


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 3), st.integers(1, 12), st.floats(-5, 5))
def test_callables_agree_with_formulas_on_any_number_of_points(dimension, count, a):
    x, values = np.random.default_rng(count).normal(size=(dimension, count)), {"a": a, "t": 0.5}
    vector = [f"a*{axis} + t" for axis in "xyz"[:dimension]]
    for source in vector, lambda x, a, t: a * x + t, lambda x, t, a: [a * c + t for c in x]:
        np.testing.assert_allclose(Field(source, "drift").tensor(x, values), a * x + 0.5)
    matrix = np.arange(2.0 * dimension).reshape(dimension, 2)
    for source in matrix, matrix.tolist(), lambda x: matrix:
        assert (Field(source, "sigma").tensor(x, values) == np.repeat(matrix[..., None], count, 2)).all()


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 12), st.integers(1, 12))
def test_columns_give_rows(rows, count):
    x, values = np.arange(count)[None] + 0.5, {"gain": np.arange(rows)[:, None] + 2.0}
    for source in "gain*x", lambda x, gain: gain * x[0]:
        assert (Field(source, "h")(x, values) == values["gain"] * x).all()


def test_one_value_a_state():
    x = np.array([[2.0, 0, 1]])
    assert Field([5, 6, 7], "h")(x, {}, 3).tolist() == [7, 5, 6]
    assert Field([5, "a + x", 7], "h")(x, {"a": 9}, 3).tolist() == [7, 5, 10]
    with pytest.raises(InputError, match="h: .* 3 states, got a list of 2"):
        Field([5, 6], "h")(x, {}, 3)


def test_values_by_label():
    field, x = Field(By("class", {"A": 2, 3: "2*error", "Straße": 7}), "noise"), np.zeros((1, 4))
    labels = np.array([["a"], ["3"], ["A"], ["Straße"]])
    assert field(x, {"class": labels, "error": np.full((4, 1), 0.25)}).ravel().tolist() == [2, 0.5, 2, 7]
    assert field(x, {"class": np.array([[3.0]]), "error": 4}) == [[8]]
    with pytest.raises(InputError, match="column 'class' holds 'Z'"):
        field(x, {"class": np.array([["Z"]]), "error": 1})
    with pytest.raises(InputError, match="differ only in case"):
        Field(By("class", {"A": 1, "a": 2}), "noise")


def test_faults_are_named():
    x = np.array([[1.0, -4]])
    with pytest.raises(InputError, match=r"sigma: sqrt\(x\) is nan at x = -4"):
        Field("sqrt(x)", "sigma")(x, {})
    with pytest.raises(InputError, match="drift: unknown name 'dampin'; did you mean 'damping'"):
        Field(["dampin*x"], "drift").require(["damping"], 1)
    with pytest.raises(InputError, match="unknown name 'y'"):
        Field("y", "h").require([], 1)
    with pytest.raises(InputError, match="h: .* is inf"):
        Field("x/0 + 1/0", "h")(x[:, :1], {})
    with pytest.raises(InputError, match="h: .* is inf"):
        Field(["1/0"], "h")(x, {})
    assert Field("log(max(x, 0))", "log_likelihood")(x, {}, allow=-np.inf).tolist() == [0, -np.inf]
    for source in True, None, [], [[[1]]], {"a": 1}, 10**400:
        with pytest.raises(InputError, match="prior: expected"):
            Field(source, "prior")
