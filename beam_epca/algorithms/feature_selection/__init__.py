"""Methods that keep original columns instead of combining them."""
