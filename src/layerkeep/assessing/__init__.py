"""What a tuning changed: the difference between two models, its drift, and where that comes from."""
