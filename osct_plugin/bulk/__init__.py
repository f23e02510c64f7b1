"""`osct caption`: any number of photos, to a terminal, a file or sidecars."""
