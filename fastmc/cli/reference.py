"""``fastmc reference``: the value of one blackjack state, with the sampling speed."""

import time
from typing import Any

import click

import fastmc as mc

from . import options, output
lazy from ..backends.threads import get_parallel_driver
lazy from ..core.checks import check_integer
lazy from ..kernels.sources.cards import BLOCK_EPISODES

_PUBLISHED_VALUE = -0.27726  # Sutton and Barto, Example 5.4.
_MIN_PARALLEL_EPISODES = 1e9  # A run of this size may need the parallel driver.


@click.command(short_help="The value of one blackjack state, from 100 million episodes.")
@options.make_sampling_options("1e8")
@options.stderr
@options.device
@click.option("--sum", "total", default=13, help="The player's sum, from 12 to 21.")
@click.option("--dealer", default=2, help="The dealer's card, with an ace as 1.")
@click.option("--usable-ace/--no-usable-ace", default=True, help="Whether an ace counts as 11.")
@click.option("--from-deal", is_flag=True, help="Start from the deal, not from one state.")
@click.option("--stick-on", default=20, help="The lowest sum at which the player sticks.")
@options.house_rules
def reference(**values: Any) -> None:
    """Estimate the value of a blackjack state by dealing every card, and show the exact value."""
    options.announce_compilation()
    game = mc.Blackjack(values["naturals"], values["natural_pays"], values["dealer_hits_soft_17"])
    state = values["total"], values["dealer"], values["usable_ace"]
    start = None if values["from_deal"] else state
    options.clear_default_cap(values)
    policy = game.stick_on(values["stick_on"])
    episodes = values["episodes"]
    keywords = {name: values[name] for name in ("seed", "threads", "device")}
    keywords["start"] = start

    # A short warm-up run loads the same kernels, so that the speed measures only sampling.
    max_episodes = check_integer(
        "episodes", _MIN_PARALLEL_EPISODES if episodes is None else episodes
    )
    warm_up_episodes = min(max_episodes, BLOCK_EPISODES + 1)
    mc.evaluate(game, policy, episodes=warm_up_episodes, progress=False, **keywords)
    if max_episodes >= _MIN_PARALLEL_EPISODES:
        get_parallel_driver()
    exact = mc.exact.evaluate(game, policy, start=start)
    start_time = time.perf_counter()
    estimate = mc.evaluate(game, policy, episodes=episodes, stderr=values["stderr"], **keywords)
    seconds = time.perf_counter() - start_time

    problem = start, values["stick_on"], game.dealer_hits_soft_17
    published = _PUBLISHED_VALUE if problem == ((13, 2, True), 20, False) else None
    rate = estimate.episodes / seconds
    fields, lines = output.describe_estimate(estimate, exact)
    if values["as_json"]:
        output.print_json(
            fields | {"published": published, "seconds": seconds, "episodes_per_second": rate}
        )
        return
    ace = "usable ace" if values["usable_ace"] else "no usable ace"
    start_text = f"sum {start[0]}, {ace}, dealer shows {start[1]}" if start else "from the deal"
    click.echo(f"{game.name.removesuffix('()')}: {start_text}, sticking on {values['stick_on']}\n")
    speed = f"{rate:,.0f} episodes per second ({seconds:.3g} s)"
    output.print_lines(
        lines | {"published": published and f"{published} (Sutton and Barto)", "speed": speed}
    )
