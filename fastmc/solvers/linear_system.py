"""Solves x = c + M x for a substochastic matrix M, to nearly full precision in every entry.

A row of M sums to 1 minus its *exit probability*. When those are tiny, as in very long episodes,
forming I - M loses them to rounding, and a general solver is silently wrong. So they are stored
separately. Fast solvers are used only where their error can be bounded. Otherwise states are
eliminated one by one with no subtraction, after Grassmann, Taksar and Heyman (1985).
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import cached_property

import numpy as np
lazy from scipy.sparse import csr_array, diags_array, eye_array, linalg

from ..backends.threads import run_interruptibly

type Solver = Callable[[np.ndarray], np.ndarray]
"""Maps a constant c to the solution x."""

MACHINE_EPSILON = 2.0**-52
TOLERANCE = 1e-9
"""The relative error allowed in each entry of a solution."""

_MAX_SMALL_STATES = 150  # A system this small is always inverted as a dense matrix.
_MAX_DIRECT_STATES = 2000  # Above this, an iterative solver is tried before LU factorization.
_MAX_DENSE_STATES = 8000
_MAX_NONZEROS = 1 << 27
_MAX_UNBLOCKED_STATES = 16
_APPROXIMATE_RTOL = 1e-7
_MAX_KRYLOV_ITERATIONS, _MAX_REFINEMENTS = 300, 4


def _make_conditioning_error() -> ValueError:
    return ValueError(
        "the Bellman system is ill-conditioned in float64, since episodes terminate too rarely; "
        "use a horizon or a smaller gamma"
    )


def _invert_dense(matrix: np.ndarray, exits: np.ndarray) -> np.ndarray:
    """Return the inverse of I - `matrix`, whose rows have the exit probabilities `exits`.

    The diagonal of `matrix` is never read, since the other entries and `exits` determine it.
    """
    size, half = len(exits), len(exits) // 2
    if size <= _MAX_UNBLOCKED_STATES:
        rows = np.hstack([matrix, exits[:, None], np.eye(size)])
        for state, row in enumerate(rows):
            row[state] = 0
            row /= row[: size + 1].sum()
            column, rows[:, state] = rows[:, state].copy(), 0
            rows += column[:, None] * row
        return rows[:, size + 1 :]
    # Block inversion. The Schur complement is the chain censored to the second half of the states.
    upper, lower = matrix[:half, half:], matrix[half:, :half]
    first = _invert_dense(matrix[:half, :half], exits[:half] + upper.sum(axis=1))
    lower = lower @ first
    second = _invert_dense(
        matrix[half:, half:] + lower @ upper, exits[half:] + lower @ exits[:half]
    )
    upper = first @ upper @ second
    return np.block([[first + upper @ lower, upper], [second @ lower, second]])


def _make_elimination_solver(matrix: csr_array, exits: np.ndarray) -> Solver:
    """Return a subtraction-free solver for the sparse `matrix` with exit probabilities `exits`.

    Each round eliminates an independent set of states with low fill-in, until the rest is dense.
    """
    rounds, rng = [], np.random.default_rng(0)
    while (size := len(exits)) > _MAX_SMALL_STATES and (
        matrix.nnz < size**2 / 16 or size > _MAX_DENSE_STATES
    ):
        if matrix.nnz > _MAX_NONZEROS:
            raise _make_conditioning_error()
        matrix = (matrix - diags_array(matrix.diagonal())).tocsr()
        rows, columns = matrix.nonzero()
        fill = np.bincount(rows, minlength=size) * np.bincount(columns, minlength=size)
        rank = fill + rng.random(size)
        eliminated = fill <= 2 * np.median(fill)
        eliminated[np.where(rank[rows] > rank[columns], rows, columns)] = False
        pivots = (matrix.sum(axis=1) + exits)[eliminated]
        outgoing = diags_array(1 / pivots) @ matrix[eliminated][:, ~eliminated]
        incoming = matrix[~eliminated][:, eliminated]
        rounds.append((eliminated, pivots, outgoing, incoming))
        matrix = matrix[~eliminated][:, ~eliminated] + incoming @ outgoing
        exits = exits[~eliminated] + incoming @ (exits[eliminated] / pivots)
    inverse = _invert_dense(matrix.toarray(), exits)

    def solve(constant: np.ndarray) -> np.ndarray:
        offsets = []
        for eliminated, pivots, _, incoming in rounds:
            offsets.append(constant[eliminated] / pivots)
            constant = constant[~eliminated] + incoming @ offsets[-1]
        x = inverse @ constant
        for (eliminated, _, outgoing, _), offset in zip(rounds[::-1], offsets[::-1], strict=True):
            x, remaining = np.empty(len(eliminated)), x
            x[eliminated], x[~eliminated] = offset + outgoing @ remaining, remaining
        return x

    return solve


def _make_lu_solver(system: csr_array) -> Solver:
    """Return a solver by sparse LU factors of `system`. Ctrl-C can end the wait for them.

    SciPy frees the factors only on the thread that computed them, so that thread lives until the
    solver is garbage-collected.
    """
    factors: list[linalg.SuperLU] = []
    ready: Future[None] = Future()
    released = threading.Event()

    def hold_factors() -> None:
        try:
            factors.append(linalg.splu(system.tocsc()))
        except Exception as error:
            ready.set_exception(error)
            return
        ready.set_result(None)
        released.wait()
        factors.clear()

    def solve(constant: np.ndarray) -> np.ndarray:
        return np.asarray(factors[0].solve(constant))

    weakref.finalize(solve, released.set)
    threading.Thread(target=hold_factors, daemon=True).start()
    run_interruptibly(ready.result)
    return solve


def _make_fast_solvers(matrix: csr_array) -> Iterator[Solver]:
    """Yield solvers of I - `matrix` whose results need a check, the likeliest to be fast first."""
    system = eye_array(matrix.shape[0], format="csr") - matrix

    def solve_iteratively(constant: np.ndarray) -> np.ndarray:
        scale = np.abs(constant).max() or 1.0
        x, status = linalg.bicgstab(
            system, constant / scale, rtol=_APPROXIMATE_RTOL / 10, maxiter=_MAX_KRYLOV_ITERATIONS
        )
        return x * (np.nan if status > 0 else scale)

    # Iteration is fast where the chain mixes well, which is exactly where LU factors fill in.
    # Paths and grids mix slowly, and have sparse factors.
    if matrix.shape[0] > _MAX_DIRECT_STATES:
        yield solve_iteratively
    try:
        yield _make_lu_solver(system)
    except RuntimeError:  # Rounding has lost the exit probabilities, so the system is singular.
        return


class LinearSystem:
    """The system x = c + M x, where ``M[rows, columns] = probabilities`` and duplicates add.

    `exit_probabilities` holds 1 minus the sum of each row.
    """

    def __init__(
        self,
        rows: np.ndarray,
        columns: np.ndarray,
        probabilities: np.ndarray,
        exit_probabilities: np.ndarray,
    ) -> None:
        self.rows = rows
        self.columns = columns
        self.probabilities = probabilities
        self.exit_probabilities = exit_probabilities
        self._fast_solver: Solver | None = None  # The one that last succeeded.

    def multiply(self, x: np.ndarray) -> np.ndarray:
        """Return M `x`: the expectation of `x` after one step."""
        return np.bincount(self.rows, self.probabilities * x[self.columns], len(x))

    def multiply_left(self, x: np.ndarray) -> np.ndarray:
        """Return `x` M: the distribution `x` after one step."""
        return np.bincount(self.columns, self.probabilities * x[self.rows], len(x))

    @cached_property
    def matrix(self) -> csr_array:
        """M as a SciPy sparse array."""
        size = len(self.exit_probabilities)
        return csr_array((self.probabilities, (self.rows, self.columns)), (size, size))

    def to_dense(self) -> np.ndarray:
        """Return M as a dense array."""
        size = len(self.exit_probabilities)
        entries = np.bincount(self.rows * size + self.columns, self.probabilities, size * size)
        return entries.reshape(size, size).astype(np.float64, copy=False)

    def solve(self, constant: np.ndarray, approximate: bool = False) -> np.ndarray:
        """Return x for c = `constant`, with a relative error below TOLERANCE in each entry.

        If `approximate` is true, a few digits relative to the largest entry suffice.
        """
        with np.errstate(all="ignore"):
            while (solver := self._fast_solver or next(self._untried_solvers, None)) is not None:
                if (x := self._solve_with_refinement(solver, constant, approximate)) is not None:
                    self._fast_solver = solver
                    return x
                self._fast_solver = None
            x = self._elimination_solver(constant)
            if approximate:
                return x
            # Elimination only adds, so its one risk is cancellation between signs of `constant`.
            magnitudes = x if constant.min() >= 0 else self._elimination_solver(np.abs(constant))
            max_error = TOLERANCE * max(np.abs(x).max(), np.abs(constant).max())
            if not MACHINE_EPSILON * magnitudes.max() <= max_error < np.inf:
                raise _make_conditioning_error()
            return x

    @cached_property
    def _elimination_solver(self) -> Solver:
        if len(self.exit_probabilities) <= _MAX_SMALL_STATES:
            return _invert_dense(self.to_dense(), self.exit_probabilities).__matmul__
        return _make_elimination_solver(self.matrix, self.exit_probabilities)

    @cached_property
    def _untried_solvers(self) -> Iterator[Solver]:
        is_small = len(self.exit_probabilities) <= _MAX_SMALL_STATES
        return iter(()) if is_small else _make_fast_solvers(self.matrix)

    def _compute_residual(
        self, constant: np.ndarray, x: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `constant` + M `x` - `x`, and a bound on its rounding error.

        It is computed from differences of `x`, so that small exit probabilities are not lost.
        """
        changes = self.probabilities * (x[self.columns] - x[self.rows])
        exits = self.exit_probabilities * x
        residual = constant - exits + np.bincount(self.rows, changes, len(x))
        magnitudes = (
            np.abs(constant) + np.abs(exits) + np.bincount(self.rows, np.abs(changes), len(x))
        )
        return residual, MACHINE_EPSILON * magnitudes

    def _is_error_bounded(self, solver: Solver, bound: np.ndarray, max_errors: np.ndarray) -> bool:
        """Return whether a residual within `bound` proves that the errors are within `max_errors`.

        Any y with y >= bound + M y is an upper bound on the errors. `solver` only proposes one.
        """
        if not (bound <= max_errors).all():
            return False
        if (bound.max() <= self.exit_probabilities.min() * max_errors).all():
            return True
        # An iterative solver is accurate only relative to its largest entry, so it needs a floor.
        for floor in 0.0, 100 * _APPROXIMATE_RTOL * bound.max():
            y = 2 * solver(bound + 1e-6 * max_errors + floor * (max_errors > 0))
            if (y <= max_errors).all() and (np.add(*self._compute_residual(bound, y)) <= 0).all():
                return True
        return False

    def _solve_with_refinement(
        self, solver: Solver, constant: np.ndarray, approximate: bool
    ) -> np.ndarray | None:
        """Return the result of `solver`, refined until its error is provably small, or None."""
        x = solver(constant)
        for _ in range(_MAX_REFINEMENTS):
            residual, rounding = self._compute_residual(constant, x)
            if not np.isfinite(residual).all():
                return None
            if approximate and np.abs(residual).max() <= _APPROXIMATE_RTOL * np.abs(constant).max():
                return x
            # An entry that cancels to about 0 is judged by the magnitudes of its successors.
            magnitudes = np.abs(x)
            magnitudes = np.maximum(magnitudes, 1e-3 * self.multiply(magnitudes))
            if self._is_error_bounded(solver, np.abs(residual) + rounding, TOLERANCE * magnitudes):
                return x
            x = x + solver(residual)
        return None
