"""`osct train`: from the user's options to a plan, its stages, their record and their results."""
