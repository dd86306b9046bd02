"""Text that a language model writes itself, to stand in for its old data. Start at `generation`."""
