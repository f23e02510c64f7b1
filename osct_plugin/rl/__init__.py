"""The parts of an RL update: roll-out, estimators, the behaviour policy and diagnostics."""
