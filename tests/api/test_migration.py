"""Stored results that a sweep retains get the current `reason` texts."""

import re
from contextlib import closing

import numpy as np
import pytest

import fastmc as mc
from fastmc.api import migration
from fastmc.api.plan import Plan
from fastmc.core import reasons
from fastmc.io.store import Store
from problems.small_mdps import ONE_STATE_LOOP

STORED_TEXTS = migration._REASON_BY_STORED_TEXT
TEXT_OF_0_3 = {reason: text for text, reason in STORED_TEXTS.items()}


@pytest.mark.parametrize("name", ["reason", "estimate reason", "reason weighted"])
@pytest.mark.parametrize(("text", "reason"), STORED_TEXTS.items())
def test_migrate_reasons_replaces_each_stored_text_once(name, text, reason):
    migrated = migration.migrate_reasons({name: text, "value": 1.0})
    assert migrated == {name: reason, "value": 1.0}
    assert migration.migrate_reasons(migrated) is migrated


def test_migrate_reasons_replaces_joined_texts():
    joined = reasons.TOO_FEW_EPISODES, reasons.HEAVY_TAIL
    template = "some errors are infinite: {}; or {}"
    fields = {"reason": template.format(*(TEXT_OF_0_3[reason] for reason in joined))}
    assert migration.migrate_reasons(fields) == {"reason": template.format(*joined)}


def test_migrate_reasons_ignores_other_fields():
    fields = {"reason": None, "label": TEXT_OF_0_3[reasons.LOW_ESS], "stderr reason": np.ones(2)}
    assert migration.migrate_reasons(fields) is fields


def downgrade_store(path):
    """Rewrite the store at `path` with the version and the reason texts of 0.3.0."""
    pattern = re.compile("|".join(map(re.escape, TEXT_OF_0_3)))
    with closing(Store(path)) as store:
        runs = store.read_runs()
        for run in runs.values():
            texts = {name: text for name, text in run.fields.items() if isinstance(text, str)}
            for name, text in texts.items():
                run.fields[name] = pattern.sub(lambda match: TEXT_OF_0_3[match[0]], text)
            run.fields["version"] = "0.3.0"
        store.write_runs(runs, expect_existing=True)


@pytest.mark.parametrize(
    ("function", "keywords", "column"),
    [
        (mc.evaluate, {}, "reason"),
        (mc.predict, {}, "reason"),
        (mc.replicate, {"runs": 3}, "reason ordinary"),
    ],
)
def test_sweep_updates_stored_reasons_without_sampling(
    function, keywords, column, tmp_path, monkeypatch
):
    path = tmp_path / "store.db"
    problem = {"env": ONE_STATE_LOOP, "policy": [0], "behavior": ONE_STATE_LOOP.uniform_policy()}
    options = {"estimator": "ordinary", "episodes": 1000, "seed": 0, "store": path}
    (expected,) = mc.sweep(function, {}, **problem, **options, **keywords).result
    downgrade_store(path)
    assert TEXT_OF_0_3[reasons.INFINITE_VARIANCE].encode() in path.read_bytes()

    monkeypatch.delattr(Plan, "run")  # Sampling would raise AttributeError.
    (result,) = mc.sweep(function, {}, **problem, **options, **keywords).result
    assert result.to_dict() == expected.to_dict() | {"version": "0.3.0"}
    assert reasons.INFINITE_VARIANCE in mc.read_sweep(path)[column].item()
    assert TEXT_OF_0_3[reasons.INFINITE_VARIANCE].encode() in path.read_bytes()  # Not rewritten.
