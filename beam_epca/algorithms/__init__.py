"""The fitting methods, each a sequence of analyzers. Nothing here imports Beam."""
