"""Callbacks for training libraries. Each module needs its library, so import the one you use."""
