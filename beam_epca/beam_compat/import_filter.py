"""An import hook that hides the optional packages that a command does not use.

Reason: speed. Beam and Arrow import pandas and the cloud clients if they are installed, which takes
about 0.9 s.

Internals used: Beam works without these packages, because only its extras install them.
"""

import sys

CLOUD_CLIENTS = (
    "google.cloud",
    "google.api_core",
    "google.auth",
    "googleapiclient",
    "apitools",
    "boto3",
)


class _HiddenPackageFinder:
    """A meta path finder that reports `packages` and their submodules as not installed."""

    def __init__(self, packages: list[str]) -> None:
        self._prefixes = tuple(f"{package}." for package in packages)

    def find_spec(self, name: str, *_: object) -> None:
        if f"{name}.".startswith(self._prefixes):
            raise ModuleNotFoundError(f"this job runs without {name}", name=name)


def hide_unused_packages(argv: list[str]) -> None:
    """Hide pandas from this process, and the cloud clients unless `argv` may need them."""
    # Parsing Beam's flags would import Beam, so inspect the text. A false positive only costs time.
    may_use_cloud = any("://" in argument or "runner" in argument for argument in argv)
    packages = ["pandas"]
    if not may_use_cloud:
        packages += CLOUD_CLIENTS
    sys.meta_path.insert(0, _HiddenPackageFinder(packages))
