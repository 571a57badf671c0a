"""The process's allocators, and its resource limits as schedulers set them with `ulimit`."""

import platform
import resource
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")

PRINT_DEFAULT_BUDGET = """
import resource
from beam_epca.runtime.budget import get_memory_budget

resource.setrlimit({rlimit}, (2**31, 2**31))
print(get_memory_budget(None))
"""

PRINT_ARROW_RESERVATION = r"""
import re
from pathlib import Path
from beam_epca.cli import main

def get_reserved_bytes():
    status = Path("/proc/self/status").read_text()
    return int(re.search(r"VmData:\s*(\d+)", status)[1]) * 1024

def allocate_first_array(argv):
    import pyarrow
    initial_bytes = get_reserved_bytes()
    pyarrow.array(range(1000))
    print(get_reserved_bytes() - initial_bytes)
    return 0

main.main = allocate_first_array
main.run([])
"""

PRINT_FAULTED_BYTES = """
import resource
from beam_epca.cli import main

def count_faulted_bytes():
    initial_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    buffers = [bytearray(2**20) for _ in range(16)]
    del buffers
    fault_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - initial_count
    return fault_count * resource.getpagesize()

def allocate_repeatedly(argv):
    count_faulted_bytes()
    count_faulted_bytes()
    print(count_faulted_bytes())
    return 0

main.main = allocate_repeatedly
main.run([])
"""


def run_program(source):
    """Run `source` in a new interpreter, and return the integer that it prints."""
    return int(subprocess.check_output([sys.executable, "-c", source]))


@pytest.mark.parametrize("rlimit", [resource.RLIMIT_DATA, resource.RLIMIT_AS])
def test_default_budget_is_half_of_rlimit(rlimit):
    assert run_program(PRINT_DEFAULT_BUDGET.format(rlimit=rlimit)) == 2**30


def test_command_limits_arrow_memory_reservation(monkeypatch):
    monkeypatch.delenv("MIMALLOC_ARENA_RESERVE", raising=False)
    assert run_program(PRINT_ARROW_RESERVATION) < 2**28


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the thresholds are glibc's")
def test_command_reuses_freed_memory_without_page_faults():
    assert run_program(PRINT_FAULTED_BYTES) < 2**20
