"""Finished tunings: taking back what one broke, and joining several."""
