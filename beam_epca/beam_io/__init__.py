"""File access inside a pipeline: Beam's file systems, input listing, and temporary files."""
