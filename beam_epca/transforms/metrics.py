"""The Beam counters of the transforms."""

from apache_beam.metrics import Metrics

METRICS_NAMESPACE = "beam_epca"


def increment_counters(**amounts: int) -> None:
    """Add each amount to the Beam counter that its keyword names."""
    for name, amount in amounts.items():
        Metrics.counter(METRICS_NAMESPACE, name).inc(amount)
