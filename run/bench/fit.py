"""The cost of the log-likelihood's gradient, in filter runs on the same cells, as the parameters grow in number."""

import time

import numpy as np

import zakai

rng = np.random.default_rng(0)


def waves(count):
    """A small sum of terms in x with a parameter each, and the parameters."""
    formula = " + ".join(f"c{k}*sin({k + 1}*x/{count})" for k in range(count))
    return formula, {f"c{k}": 0.2 / count for k in range(count)}


def walk(count, axes):
    return np.sin(np.cumsum(rng.normal(0, 0.3, (count, axes)), 0)) + rng.normal(0, 0.4, (count, axes))


def line(count):
    terms, values = waves(count - 2)
    model = zakai.Diffusion(
        zakai.Box([[-4, 4]]), [f"{terms} - x"], "s", "exp(-x**2)", parameters=values | {"s": 0.8, "r": 0.4}
    )
    return model, zakai.Samples(0.2 * np.arange(5000), walk(5000, 1), "x", "r")


def box(count):
    terms, values = waves(count - 2)
    domain, drift = zakai.Box([[-4, 4], [-4, 4]]), ["y", f"{terms} - x - 0.5*y"]
    model = zakai.Diffusion(domain, drift, [0.4, "s"], "exp(-x**2 - y**2)", parameters=values | {"s": 0.7, "r": 0.4})
    return model, zakai.Samples(np.cumsum(rng.uniform(0.1, 0.3, 150)), walk(150, 1), "x", "r")


def mesh(count):
    """The mobility, and an error for each class of fixes."""
    errors = {f"error{k}": 0.4 + 0.02 * k for k in range(count - 1)}
    pond = zakai.Polygon([[-9, -8], [9, -9], [8, 9], [0, 3], [-9, 8]])
    model = zakai.Diffusion(pond, None, "s", parameters=errors | {"s": 0.7})
    noise, classes = zakai.By("grade", {name: name for name in errors}), {"grade": rng.choice(list(errors), 100)}
    return model, zakai.Samples(np.cumsum(rng.uniform(0.2, 1, 100)), walk(100, 2), ["x", "y"], noise, columns=classes)


def chain(count):
    """A ring of states, each with its own rate."""
    rates = [[f"q{i}" if j == (i + 1) % (count - 1) else 0 for j in range(count - 1)] for i in range(count - 1)]
    model = zakai.Chain(rates, parameters={f"q{i}": 1.0 for i in range(count - 1)} | {"r": 0.5})
    return model, zakai.Samples(0.2 * np.arange(20_000), walk(20_000, 1), "cos(x)", "r")


def seconds(job, point):
    """The least of two runs."""
    spans = []
    for _ in range(2):
        began = time.process_time()
        job(point)
        spans.append(time.process_time() - began)
    return min(spans)


for case in line, box, mesh, chain:
    for count in 3, 20:
        model, data = case(count)
        likelihood = zakai.Likelihood(model, data, list(model.parameters))
        likelihood.gradient(likelihood.start)  # finds the cells, and compiles
        value, gradient = (seconds(job, likelihood.start) for job in (likelihood.value, likelihood.gradient))
        what = f"{case.__name__}, {likelihood.series[0].unknowns:,} unknowns, {count} parameters"
        print(f"{what}, one filter run: {value:.3f} s")
        print(f"{what}, value and gradient in filter runs: {gradient / value:.1f}", flush=True)
