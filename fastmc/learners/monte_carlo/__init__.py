"""Monte Carlo control by averaged returns (Sutton and Barto, sections 5.3, 5.4 and 5.7)."""
