"""The report and the rating page."""

GALLERY = 20
"""How many photos a report shows, unless it is told otherwise."""
