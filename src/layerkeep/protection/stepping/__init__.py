"""What happens at `optimizer.step()`. `hooks` calls `step`, whose stages use `distillation` and `pulls/`."""
