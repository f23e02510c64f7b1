"""Vocabularies, which make a model's tokens, and segmenters, which make the words that metrics count."""
