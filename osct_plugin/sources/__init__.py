"""Other people's files: their captions, results and features."""
