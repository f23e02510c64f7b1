"""The blind rating study: its file, its page and its tally."""
