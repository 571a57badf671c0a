"""The HTML report of an output directory. No module here imports Beam."""
