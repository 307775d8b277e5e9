"""From recipes, stored runs, files, flags and keywords to a command's settings. Start at `layers.py`."""
