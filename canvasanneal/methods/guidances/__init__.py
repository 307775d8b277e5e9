"""A file here that defines GUIDANCE is a choice for `guidance.name`."""
