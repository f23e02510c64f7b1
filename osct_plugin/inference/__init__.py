"""A checkpoint on its own: captioning with it, and exporting it."""
