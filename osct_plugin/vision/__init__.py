"""Opening photos, and turning them into features."""
