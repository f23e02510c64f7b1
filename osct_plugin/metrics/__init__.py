"""Scores of generated text: on tensors for training, and through pycocoevalcap for reports."""
