"""The captioning task: batches, checkpoints, validation and the generator."""
