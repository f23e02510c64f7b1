"""The report, which shows the results of `run`."""

GALLERY = 20
"""How many photos a report shows, unless it is told otherwise."""
