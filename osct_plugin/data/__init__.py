"""Caption readers, extractors, the tokeniser and the DATA folder."""
