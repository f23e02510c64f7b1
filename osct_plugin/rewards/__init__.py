"""What RL maximises: scores of sampled texts."""
