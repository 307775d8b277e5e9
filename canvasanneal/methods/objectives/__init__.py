"""A file here that defines OBJECTIVE is a choice for `objective.name`."""
