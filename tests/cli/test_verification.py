"""`fastmc verify` passes on correct code, and detects injected biases."""

import dataclasses

import numpy as np
import pytest
from click.testing import CliRunner

import fastmc as mc
from fastmc.cli import main, verification
from fastmc.estimators.mdp import cards


def run_verify(only, steps):
    return CliRunner().invoke(main, ["verify", "--steps", steps, "--only", only])


@pytest.mark.parametrize("only", ["FrozenLake-v1", "difference", "distribution", "Casino()"])
def test_verify_passes_with_few_steps(only):
    completed = run_verify(only, "3e6")
    assert completed.exit_code == 0, completed.output


@pytest.mark.long
def test_verify_replicates_in_chunks_that_fit_in_memory(monkeypatch):
    monkeypatch.setattr(verification, "_MAX_RUNS", 2000)
    monkeypatch.setattr("fastmc.core.checks.MAX_RESULT_BYTES", 1 << 23)
    (verdict,) = verification.verify(3e6, only="Simulated Blackjack() replicate")
    assert (verdict.passed, verdict.comparison_count) == (True, 9)


def test_verify_detects_a_dealer_who_sticks_too_early(monkeypatch):
    def make_biased_table(game, sticks, original=cards._make_stick_table):
        table = original(game, sticks)
        table[6, 0] = table[7, 0]  # Soft 16, as if it were soft 17.
        return table

    monkeypatch.setattr(cards, "_make_stick_table", make_biased_table)
    monkeypatch.setattr(mc.MDP, "cached", lambda env, key, build: build())
    completed = run_verify("Blackjack() cards, optimal from the deal", "1e9")
    assert completed.exit_code == 1
    assert "FAIL" in completed.output


def test_verify_detects_a_biased_discount(monkeypatch):
    def make_biased_function(function):
        return lambda *arguments, gamma=1.0, **keywords: function(
            *arguments, gamma=gamma * 1.001 if gamma < 1 else 0.999, **keywords
        )

    for name in "evaluate", "predict", "control", "replicate", "difference", "distribution":
        monkeypatch.setattr(verification, name, make_biased_function(getattr(mc, name)))
    verdicts = list(verification.verify(2e7, only="FrozenLake-v1"))
    assert [verdict.name for verdict in verdicts if verdict.passed] == []


def test_verify_rejects_an_infinite_stderr(monkeypatch):
    def evaluate_with_infinite_stderr(*arguments, **options):
        return dataclasses.replace(mc.evaluate(*arguments, **options), stderr=np.inf)

    monkeypatch.setattr(verification, "evaluate", evaluate_with_infinite_stderr)
    assert run_verify("Taxi-v4 evaluate, on-policy", "1e5").exit_code == 1
