"""A limit on the memory that a stranger's file or template can make this process take."""

import contextlib
import os
import resource
from collections.abc import Iterator


def _address_space() -> int:
    file = os.open("/proc/self/statm", os.O_RDONLY)
    try:
        return int(os.read(file, 256).split()[0]) * resource.getpagesize()
    finally:
        os.close(file)


@contextlib.contextmanager
def growing_by_at_most(allowance: int) -> Iterator[None]:
    """Within it, taking more than so many further bytes raises MemoryError."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    most = _address_space() + allowance
    if soft == resource.RLIM_INFINITY or most < soft:
        resource.setrlimit(resource.RLIMIT_AS, (most, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
