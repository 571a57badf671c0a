"""The worker's resources: CPU count, memory budget and thread pools."""
