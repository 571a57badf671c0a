"""Per-column statistics that merge exactly: counts, moments, histograms and entropy."""
