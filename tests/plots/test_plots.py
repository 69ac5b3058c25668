"""Plots show the numbers that they are given."""

import numpy as np
import pytest
from matplotlib import pyplot

import fastmc as mc
from problems.small_mdps import BLACKJACK, SOFT_13, STICK_20, UNIFORM_POLICY, load_gymnasium_mdp


@pytest.fixture
def ax():
    return pyplot.subplots()[1]


def test_value_heatmap_has_sums_as_rows_and_cards_as_columns(ax):
    values = mc.exact.predict(BLACKJACK, STICK_20)
    assert mc.plots.value_heatmap(values, True, ax) is ax
    assert ax.images[0].get_array()[13 - 12, 2 - 1] == values.v[BLACKJACK.index(SOFT_13)]


def test_value_surface_requires_3d_axes(ax):
    values = mc.predict(BLACKJACK, STICK_20, episodes=100, seed=0)
    assert mc.plots.value_surface(values).name == "3d"
    with pytest.raises(ValueError, match="projection='3d'"):
        mc.plots.value_surface(values, ax=ax)


def test_policy_chart_marks_suboptimal_actions(ax):
    policy = mc.exact.control(BLACKJACK).greedy.copy()
    policy[BLACKJACK.index(SOFT_13)] = 0
    assert mc.plots.policy_chart(policy, True, ax).collections[0].get_offsets().tolist() == [
        [2, 13]
    ]


def test_error_curves_include_the_exact_curve(ax):
    options = {"start": SOFT_13, "behavior": UNIFORM_POLICY, "estimator": "ordinary", "seed": 0}
    runs = mc.replicate(BLACKJACK, STICK_20, runs=10, episodes=[1, 10], **options)
    sampled, exact = mc.plots.error_curves(runs, ax).lines
    np.testing.assert_array_equal(sampled.get_ydata(), runs.mse["ordinary"])
    np.testing.assert_allclose(exact.get_ydata(), [10.1562126, 1.01562126])
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
    assert len(mc.plots.running_estimates(runs).lines) == 11


def test_learning_curve_shows_the_exact_regret(ax):
    result = mc.control(load_gymnasium_mdp("Taxi-v4"), episodes=20_000, gamma=0.9, seed=0)
    np.testing.assert_array_equal(
        mc.plots.learning_curve(result, ax=ax).lines[0].get_ydata(), mc.exact.learning_curve(result)
    )


@pytest.mark.parametrize(
    ("name", "shape"), [("FrozenLake-v1", (4, 4)), ("CliffWalking-v1", (4, 12))]
)
def test_grid_values_have_the_shape_of_the_map(name, shape, ax):
    optimum = mc.exact.control(load_gymnasium_mdp(name), gamma=0.9)
    np.testing.assert_array_equal(optimum.plot(ax).images[0].get_array(), optimum.v.reshape(shape))


def test_racetrack_paths_run_from_the_start_to_the_finish(ax):
    track = mc.Racetrack("#..F\n...F\nS###", noise=0)
    path = (
        mc.plots.racetrack_paths(track, mc.exact.control(track).policy, ax).lines[-1].get_xydata()
    )
    assert path[0].tolist() == [0, 2]
    assert path[-1][0] >= 3


def test_value_surface_has_the_values_as_heights():
    values = mc.exact.predict(BLACKJACK, STICK_20)
    (surface,) = mc.plots.value_surface(values, True).collections
    heights = values.v[1::2].reshape(10, 10)
    corners = heights[1:, 1:] + heights[:-1, 1:] + heights[1:, :-1] + heights[:-1, :-1]
    np.testing.assert_allclose(surface.get_array(), corners.ravel() / 4)


def test_estimate_plot_shows_its_interval():
    result = mc.evaluate(BLACKJACK, STICK_20, episodes=1000, seed=0)
    interval, point = result.plot().lines
    assert (tuple(interval.get_xdata()), *point.get_xdata()) == (result.interval(), result.value)


def test_diagnosis_plot_shows_stderr_by_episode_count():
    result = mc.exact.diagnose(BLACKJACK, STICK_20, behavior=UNIFORM_POLICY, start=SOFT_13)
    for line, variance in zip(result.plot().lines, (10.1562126, 9.578028), strict=True):
        np.testing.assert_allclose(line.get_xdata() * line.get_ydata() ** 2, variance)


def test_comparison_plot_marks_its_outliers():
    v = mc.exact.predict(BLACKJACK, STICK_20).v + 0.5 * (np.arange(200) == 7)
    marked = mc.compare(BLACKJACK, STICK_20, v=v, stderr=0.1).plot().lines[1]
    np.testing.assert_allclose(marked.get_xydata(), [[7, 0.5]])


def test_values_plot_is_by_state_for_other_environments():
    values = mc.predict(
        load_gymnasium_mdp("Taxi-v4"),
        load_gymnasium_mdp("Taxi-v4").uniform_policy(),
        gamma=0.5,
        episodes=100,
        seed=0,
    )
    np.testing.assert_array_equal(values.plot().lines[0].get_ydata(), values.v)


def test_blackjack_plot_has_panels_without_and_with_a_usable_ace():
    optimum = mc.exact.control(BLACKJACK)
    for usable, panel in enumerate(optimum.plot()):
        np.testing.assert_array_equal(
            panel.images[0].get_array().ravel(), optimum.greedy[usable::2]
        )


def test_solution_plot_shows_state_labels_and_greedy_actions():
    def list_outcomes(state, action):
        return [
            (1, "worn" if action == "run" else "new", (state == "new") * (action == "run"), False)
        ]

    machine = mc.MDP.from_step(list_outcomes, start="new", actions=["run", "repair"])
    ax = mc.control(machine, gamma=0.5, episodes=999, seed=0).plot()
    assert [label.get_text() for label in ax.get_xticklabels()] == ["new", "worn"]
    assert {text.get_text() for text in ax.get_legend().texts} == {"action run", "action repair"}
    assert (
        mc.exact.control(load_gymnasium_mdp("FrozenLake-v1"), gamma=0.99).plot().texts[0].get_text()
        == "0.54\naction 0"
    )
