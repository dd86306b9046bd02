"""What a model could do before a tuning and after it, judged by its answers. Start at `asking`."""
