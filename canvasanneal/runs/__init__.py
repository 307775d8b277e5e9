"""All that knows a run's folder: reading and writing it, resuming, exporting, and upgrading old records."""
