"""Every workaround that depends on Beam's internals. Other modules use only its public API.

A workaround stays only if Beam has no public equivalent, or if it saves at least 10 % of a small
job: 64 components of the Gowalla training set. Each module gives its reason, and has a test in
`tests/unit/beam_compat/`. They are separate modules because `import_filter` must run before Beam is
imported.
"""
