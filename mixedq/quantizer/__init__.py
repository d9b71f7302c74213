"""Making mixed checkpoints, and measuring what they lose."""
