"""Reinforcement learning. Start at loop.py, which is Algorithm 1."""
