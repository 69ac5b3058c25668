"""Casino blackjack: rules, charts, card counting, exact analysis, simulation and learning."""
