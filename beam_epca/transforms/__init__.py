"""The Beam transforms, which apply `io` and `algorithms` to PCollections."""
