"""Tau2 (Barres et al., 2025): the harness, a child process, reaches the model through the server."""
