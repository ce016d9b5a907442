"""Stops the C allocator from returning a network's working memory to the operating system after every pass."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Let this process retain up to 512 MB of freed memory for its next tensors. A no-op without glibc.

    By default glibc unmaps large blocks as they are freed, and each feature map then starts with a page fault for
    every 4 KB. Call this once before training on a CPU. Only entry points call it: it affects the whole process.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_THRESHOLD, 32 << 20)  # glibc's maximum
        mallopt(M_TRIM_THRESHOLD, 512 << 20)


def release_freed_memory() -> None:
    """Return the heap's free pages to the operating system. A no-op without glibc."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
