"""The example MDPs of Sutton and Barto: blackjack, racetrack, random walk and one-state loop."""
