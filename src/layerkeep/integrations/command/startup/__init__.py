"""This folder goes on the command's PYTHONPATH, so it holds nothing else that could be imported."""
