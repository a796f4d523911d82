"""What to run: the task, the space, the settings, probes and pruning."""
