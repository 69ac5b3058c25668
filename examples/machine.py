"""A machine that wears out. Running this file writes the example log."""

from pathlib import Path

import fastmc as mc

OUTPUT = {"new": 3.0, "worn": 2.0, "failing": 0.0}
WORSE = {"new": "worn", "worn": "failing", "failing": "failing"}
LOGGING_POLICY = {
    "new": {"run": 0.8, "repair": 0.2},
    "worn": {"run": 0.5, "repair": 0.5},
    "failing": {"run": 0.4, "repair": 0.6},
}


def list_outcomes(state: str, action: str) -> list[tuple[float, str, float, bool]]:
    """Running pays and may wear the machine. One shift in three is the last."""
    reward = OUTPUT[state] if action == "run" else -1.0
    next_states = [state, WORSE[state]] if action == "run" else ["new", "new"]
    return [
        (1 / 3, next_states[0], reward, False),
        (1 / 3, next_states[1], reward, False),
        (1 / 3, state, reward, True),
    ]


machine = mc.MDP.from_step(list_outcomes, start="new", actions=["run", "repair"])

if __name__ == "__main__":
    log = mc.simulate(machine, LOGGING_POLICY, episodes=200, seed=0)
    log.to_csv(Path(__file__).with_name("log.csv"))
