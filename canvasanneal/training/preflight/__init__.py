"""What a run checks, shows and estimates before it loads weights."""
