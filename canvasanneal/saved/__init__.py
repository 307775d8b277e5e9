"""What a training run has stored, as later commands read it."""
