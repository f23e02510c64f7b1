"""`osct review`: a person checks a file of captions."""
