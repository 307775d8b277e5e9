"""A command's settings, from recipes, stored runs, files, flags and keywords. Start at `layers.py`."""
