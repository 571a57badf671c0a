"""Reading input files, and writing models and scores. Nothing here imports Beam."""
