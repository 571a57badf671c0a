"""The types that all layers share: row blocks, the input schema and array references."""
