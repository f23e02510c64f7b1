"""Rules for which words may come next."""
