"""The DATA folder: which examples go into it, its text files and its feature file."""
