"""`sweep`: a public function over every configuration of a grid, with an optional store."""

import uuid
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from os import PathLike

import numpy as np
import pandas as pd
lazy from distributed import Client

from ..backends.executor import Executor
from ..backends.jobs import Job, run_jobs
from ..core import checks
from ..core.hashing import compute_fingerprint
from ..core.results.base import Fields, Result
from ..core.signatures import hide_annotations
from ..core.space import normalize_label
from ..io.store import Store, StoredRun
from .argument_types import GridArgument
from .control import ControlPlan, control
from .difference import DifferencePlan, difference
from .distribution import DistributionPlan, distribution
from .evaluate import EvaluatePlan, evaluate
from .exact_columns import ExactColumn, make_exact_column
from .grid import Arguments, Grid, format_label
from .migration import migrate_reasons, migrate_result
from .plan import Plan
from .predict import PredictPlan, predict
from .replicate import ReplicatePlan, replicate

_PLAN_BY_FUNCTION: dict[Callable[..., Result], Callable[..., Plan[Result]]] = {
    evaluate: EvaluatePlan,
    predict: PredictPlan,
    control: ControlPlan,
    difference: DifferencePlan,
    distribution: DistributionPlan,
    replicate: ReplicatePlan,
}


@hide_annotations
def sweep(
    verb: Callable[..., Result] | str,
    grid: GridArgument,
    *,
    runs: int = 1,
    seed: int | None = None,
    threads: int | None = None,
    progress: bool | None = None,
    client: Client | None = None,
    device: str = "cpu",
    store: str | PathLike[str] | None = None,
    exact: bool = False,
    paired: bool = False,
    **fixed: object,
) -> pd.DataFrame:
    """Call a function `runs` times for each configuration of a grid.

    Parameters
    ----------
    verb : function or str
        `evaluate`, `predict`, `control`, `difference`, `distribution` or `replicate`.
    grid : dict
        For each argument to vary, a list of values or a dict of labels to values. A key may also be
        a field of a simulator's `parameters`. Each combination is a configuration.
    runs : int
        The number of independent runs of each configuration. For `replicate` they form one row.
    seed, threads, progress, device
        As for `evaluate`.
    client : dask.distributed.Client, optional
        Run the configurations on this client's workers.
    store : path, optional
        An SQLite file that caches finished runs, so that a repeated sweep samples only the rest.
    exact : bool
        Add a column from the exact solution: "regret" for `control`, the root mean squared error
        "rmse" for `predict`, and otherwise the "exact" value.
    paired : bool
        Use common random numbers for all the configurations of a run, which reduces the variance
        of their differences. A row's seed then reproduces it only in a paired sweep.
    **fixed
        The function's other arguments, including `env`.

    Returns
    -------
    DataFrame
        A row for each configuration and run: the grid's names, "run", the result's scalar fields,
        and "result". A row's "seed" reproduces it in a single call. ``attrs["seed"]`` is the
        sweep's seed. An exception raised during sampling has the finished rows in its attribute
        ``partial``.

    Examples
    --------
    >>> game = mc.Blackjack()
    >>> grid = {"policy": {total: game.stick_on(total) for total in (17, 20)}}
    >>> mc.sweep(mc.evaluate, grid, env=game, episodes=1e6, seed=0).value.round(2).tolist()
    [-0.08, -0.35]
    """
    runs = checks.check_integer("runs", runs)
    executor = Executor(threads, progress, client, device)
    exact, paired = checks.check_boolean("exact", exact), checks.check_boolean("paired", paired)
    sweep_grid = _SweepGrid(_resolve_function(verb), grid, fixed, runs, exact, paired)
    for plan in sweep_grid.plans:  # A worker runs a whole job, so every plan accepts a client.
        plan.check_executor(Executor(1, device=device))
    with ExitStack() as stack:
        cache = None if store is None else stack.enter_context(closing(Store(store)))
        seed = cache.resolve_seed(seed) if cache else checks.resolve_seed(seed)
        jobs = sweep_grid.make_jobs(seed, cache is not None)
        finished, has_stale = (
            _load_cached_results(sweep_grid, jobs, cache) if cache else ({}, False)
        )
        pending = list({job.key: job for job in jobs if job.key not in finished}.values())
        executor.progress_total = len(pending)
        executor.progress_unit = "runs"
        try:
            with executor, closing(run_jobs(sweep_grid.plans, pending, executor)) as batches:
                for batch in batches if pending else ():
                    succeeded = {job: output for job, output in batch if isinstance(output, dict)}
                    finished |= {job.key: fields for job, fields in succeeded.items()}
                    if cache and succeeded:
                        stored_runs = sweep_grid.make_stored_runs(succeeded)
                        cache.write_runs(stored_runs, expect_existing=has_stale)
                    executor.record_progress(len(succeeded))
                    for job, output in batch:
                        if isinstance(output, Exception):
                            index = job.configuration_index
                            raise sweep_grid.add_configuration_context(index, output) from output
        except BaseException as error:
            vars(error)["partial"] = partial = sweep_grid.make_frame(jobs, finished, seed)
            error.add_note(
                f"{len(partial):,} of {len(jobs):,} rows finished; see this error's .partial"
            )
            raise
    return sweep_grid.make_frame(jobs, finished, seed)


@hide_annotations
def read_sweep(store: str | PathLike[str]) -> pd.DataFrame:
    """Read every result in a store, without the grid that produced it.

    Parameters
    ----------
    store : path
        A file that `sweep` wrote. It is not modified.

    Returns
    -------
    DataFrame
        A row for each configuration and run: the grid's names, "run", "verb", and the stored
        fields, including arrays. Results that 0.1.0 stored have only their fields, until a sweep
        uses them. If some are damaged, the error has the intact rows in its attribute ``partial``.

    Examples
    --------
    >>> fixed = {"env": mc.OneStateLoop(), "policy": [0], "episodes": 99}
    >>> _ = mc.sweep("evaluate", {"gamma": [0.5, 0.9]}, store="s.db", **fixed)
    >>> sorted(mc.read_sweep("s.db").gamma)
    [0.5, 0.9]
    """
    with closing(Store(store, copy=True)) as cache:
        rows = []
        for run in cache.read_runs().values():
            labels = {name: normalize_label(label) for name, label in (run.labels or {}).items()}
            fields = migrate_reasons(run.fields)
            rows.append(labels | fields | labels)  # Labels come first, and take precedence.
        frame = pd.DataFrame(rows)
        frame.attrs["seed"] = cache.read_seed()
    if cache.damaged_count:
        error = ValueError(
            f"{cache.damaged_count:,} stored results of {cache.path} are damaged; running the "
            "sweep again replaces them, and this error's .partial has the others"
        )
        vars(error)["partial"] = frame
        raise error
    return frame


def _resolve_function(verb: Callable[..., Result] | str) -> Callable[..., Result]:
    """Return the public function that `verb` is or names."""
    by_name = {function.__name__: function for function in _PLAN_BY_FUNCTION}
    if callable(verb) and verb in by_name.values():
        return verb
    return by_name[checks.check_choice("verb", verb, by_name)]


def _load_cached_results(
    grid: _SweepGrid, jobs: list[Job], store: Store
) -> tuple[dict[str, Fields], bool]:
    """Return the valid stored fields of `jobs` by key, and whether others must be replaced.

    Only results of 0.1.0, which lack labels, are written back, so that a read-only store works.
    """
    stored_runs = store.read_runs([job.key for job in jobs])
    if store.damaged_count:
        warnings.warn(
            f"{store.damaged_count:,} stored results of {store.path} were damaged, "
            "and will be sampled again",
            stacklevel=3,
        )
    cached, migrated = {}, {}
    for job in jobs:
        plan = grid.plans[job.configuration_index]
        if (run := stored_runs.get(job.key)) and (fields := migrate_result(plan, run)):
            cached[job.key] = fields
            if run.labels is None:
                migrated[job] = fields
    if migrated:
        store.write_runs(grid.make_stored_runs(migrated), expect_existing=True)
    return cached, bool(store.damaged_count) or len(cached) < len(stored_runs)


def _encode_label(label: object) -> object:
    """Return a grid's `label` in JSON types."""
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, tuple):
        return [_encode_label(part) for part in label]
    return label if isinstance(label, int | float | str | None) else format_label(label)


class _SweepGrid(Grid):
    """A grid with a `Plan` for each configuration, each to be run `run_count` times."""

    def __init__(
        self,
        function: Callable[..., Result],
        grid: GridArgument,
        fixed: Arguments,
        run_count: int,
        exact: bool,
        paired: bool,
    ) -> None:
        if function is replicate and isinstance(grid, Mapping) and "runs" not in grid:
            fixed, run_count = fixed | {"runs": run_count}, 1
        super().__init__(function, grid, fixed, run_count)
        self.paired = paired
        self.exact_columns: list[ExactColumn] = []
        pairing = {"paired": True} if paired and function is not control else {}

        def make_plan(arguments: Arguments) -> Plan[Result]:
            plan = _PLAN_BY_FUNCTION[function](**arguments, **pairing)
            self.exact_columns.append(
                make_exact_column(self.function_name, arguments) if exact else lambda _: {}
            )
            return plan

        self.plans = self.map_configurations(make_plan)

    def make_jobs(self, seed: int, has_store: bool) -> list[Job]:
        """Return a job for each configuration and run.

        A job's key and seed depend on its arguments, and not on its index in the grid. User code
        changes the key but not the seed, because bytecode differs between versions of Python.
        Configurations that differ only in their code are distinguished by their order.
        """
        jobs = []
        ranks_by_plan_key: dict[str, dict[str, int]] = {}
        for index, plan in enumerate(self.plans):
            plan_key, fingerprints = plan.compute_key(), plan.get_fingerprints(has_store)
            # Opaque code may have changed, so a random digest makes every lookup a cache miss.
            digests = [uuid.uuid4().hex if item.is_opaque else item.digest for item in fingerprints]
            ranks = ranks_by_plan_key.setdefault(plan_key, {})
            rank = ranks.setdefault(compute_fingerprint(*digests), len(ranks))
            for run in range(self.run_count):
                run_key = compute_fingerprint(plan_key, seed, run, *[rank] * bool(rank))
                run_key = compute_fingerprint(run_key, "paired") if self.paired else run_key
                key = compute_fingerprint(run_key, *digests) if fingerprints else run_key
                seed_digest = compute_fingerprint(seed, run) if self.paired else run_key
                jobs.append(Job(key, index, run, int(seed_digest[:13], 16)))
        return jobs

    def make_stored_runs(self, fields_by_job: dict[Job, Fields]) -> dict[str, StoredRun]:
        """Return finished jobs by key, each with the leading columns of its row in `read_sweep`."""
        stored_runs = {}
        for job, fields in fields_by_job.items():
            index = job.configuration_index
            columns = {
                "run": job.run,
                "verb": self.function_name,
                "episodes": fields.get("episodes", self.plans[index].episode_count),
            }
            labels = {name: _encode_label(label) for name, label in self.get_labels(index).items()}
            stored_runs[job.key] = StoredRun(fields, labels | columns | labels)
        return stored_runs

    def make_frame(self, jobs: list[Job], finished: dict[str, Fields], seed: int) -> pd.DataFrame:
        """Return a row for each of `jobs` whose key is in `finished`."""
        rows = []
        for job in jobs:
            if job.key in finished:
                index = job.configuration_index
                result = self.plans[index].make_result(finished[job.key])
                labels = self.get_labels(index)
                columns = result.scalars() | self.exact_columns[index](result)
                rows.append(labels | {"run": job.run} | columns | labels | {"result": result})
        frame = pd.DataFrame(rows)
        frame.attrs |= {"seed": seed, "grid": self.names}
        return frame
