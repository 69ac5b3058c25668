"""The sampling budget of `control`, in episodes or in steps."""

from typing import NamedTuple

from ..core import checks


class Budget(NamedTuple):
    """A budget of `size` steps if `counts_steps`, and otherwise of `size` episodes."""

    size: int
    counts_steps: bool

    @classmethod
    def from_arguments(cls, episodes: object, steps: object) -> Budget:
        """Validate the arguments `episodes` and `steps` of `control`."""
        if (episodes is None) == (steps is None):
            raise TypeError(
                f"pass either steps= or episodes=, got steps={steps!r}, episodes={episodes!r}"
            )
        if steps is None:
            return cls(checks.check_integer("episodes", episodes), False)
        return cls(checks.check_integer("steps", steps), True)

    def to_steps(self, mean_length: float) -> int:
        """Return the budget in steps, if an episode has `mean_length` steps."""
        return self.size if self.counts_steps else int(self.size * mean_length)
