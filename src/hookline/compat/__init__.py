"""One module per replaced library: change a program's imports to it, and nothing else."""
