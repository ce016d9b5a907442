"""From the training cases and the budget to a plan."""
