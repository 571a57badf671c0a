"""The pipeline of each command, from input paths to committed output."""
