"""The ergodic classes of a finite chain."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import splu


@dataclass(frozen=True, eq=False)
class Classes:
    """The `ergodic` classes, which the chain never leaves, and the `transient` states.

    Row k of `invariant` is the stationary law on class k. Row k of `absorption` is the chance, from each state, of
    ending in class k: these rows span the kernel of the rate matrix.
    """

    ergodic: list[np.ndarray]
    transient: np.ndarray
    invariant: np.ndarray
    absorption: np.ndarray


def classes(rates: sparse.csr_array) -> Classes:
    """The classes of a rate matrix, in the order of their first states."""
    moves = sparse.coo_array(rates > 0)
    labels = connected_components(moves, connection="strong")[1]
    leaks = np.isin(labels, labels[moves.row[labels[moves.row] != labels[moves.col]]])
    ergodic = [np.flatnonzero(labels == label) for label in dict.fromkeys(labels[~leaks].tolist())]
    transient, (invariant, absorption) = np.flatnonzero(leaks), np.zeros((2, len(ergodic), len(labels)))
    for law, chance, states in zip(invariant, absorption, ergodic):
        law[states] = chance[states] = 1
        if len(rest := states[1:]):
            law[rest] = splu(rates[rest][:, rest].tocsc()).solve(-rates[states[:1]][:, rest].toarray()[0], "T")
        law /= law.sum()
    if len(transient):
        absorption[:, transient] = (
            splu(rates[transient][:, transient].tocsc()).solve(-rates[transient] @ absorption.T).T
        )
    return Classes(ergodic, transient, invariant, absorption)
