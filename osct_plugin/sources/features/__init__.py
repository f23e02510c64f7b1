"""Features that other codebases extracted. They are indexed first, and then read one image at a time."""
