"""Data sets, and the task streams cut from them."""
