"""Reports, budgets, stages and commands, all on one boundary."""
