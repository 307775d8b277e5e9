"""Users' reward functions, and the processes that grade completions."""
