"""Adapters for scikit-learn, Beam YAML and `MLTransform`."""
