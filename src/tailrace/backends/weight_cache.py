"""Packed weights on disk, so that a second start or a restart only has to map them."""

import contextlib
import hashlib
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

_UNUSED_SECONDS = 30 * 86400
_WRITE_BYTES = 16 << 20  # Large aligned writes let the kernel keep the file in huge pages.
_SYNC_BYTES = 512 << 20  # One sync of a whole model could take long enough to look like a freeze.


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("TAILRACE_CACHE") or Path(base) / "tailrace")


def cached(
    identity: tuple[str, str],
    size: int,
    pieces: Callable[[], Iterator[bytes | memoryview]],
    warn: Callable[[str], None],
) -> mmap.mmap:
    """The pieces, one after another. A new second half of `identity` supersedes the old."""

    def write(file: IO[bytes] | mmap.mmap) -> None:
        pending, synced = bytearray(), 0
        for piece in pieces():
            pending += piece
            if whole := len(pending) // _WRITE_BYTES * _WRITE_BYTES:
                file.write(pending[:whole])
                del pending[:whole]
            if not isinstance(file, mmap.mmap) and file.tell() > synced + _SYNC_BYTES:
                os.fsync(file.fileno())
                synced = file.tell()
        file.write(pending)

    digests = (hashlib.sha256(ascii(half).encode()).hexdigest()[:16] for half in identity)
    path = cache_folder() / f"{'-'.join(digests)}.packed"
    try:
        if not path.exists() or path.stat().st_size != size:
            _make_room(path, size)
            with _appearing_whole(path) as file:
                write(file)
        with contextlib.suppress(OSError):  # A cache may be read-only.
            os.utime(path)
        with path.open("rb") as file:
            return _in_huge_pages(mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ))
    except OSError as error:
        warn(
            f"Packed weights cannot be kept in {path.parent} ({error.strerror}), so starts and "
            "restarts will be slow. Set TAILRACE_CACHE to a folder with room."
        )
    memory = _in_huge_pages(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
    write(memory)
    return memory


def _make_room(path: Path, size: int) -> None:
    """Removes what `path` supersedes, and what has not been used for a month."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for other in path.parent.glob("*.packed"):
        with contextlib.suppress(FileNotFoundError):
            superseded = other.name.rpartition("-")[0] == path.name.rpartition("-")[0]
            if superseded or other.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                other.unlink()
    if shutil.disk_usage(path.parent).free < size:
        raise OSError(0, "not enough disk space")


@contextlib.contextmanager
def _appearing_whole(path: Path) -> Iterator[IO[bytes]]:
    """A file that gets its name only once it is complete. On Linux, a kill leaves nothing."""
    with contextlib.ExitStack() as stack:
        folder = os.open(path.parent, os.O_RDONLY)
        stack.callback(os.close, folder)
        file: IO[bytes]
        try:
            nameless = os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o600)
            file, name = stack.enter_context(os.fdopen(nameless, "wb")), f"/proc/self/fd/{nameless}"
        except (AttributeError, OSError):
            file = stack.enter_context(
                tempfile.NamedTemporaryFile(dir=path.parent, suffix=".packed")
            )
            name = file.name
        yield file
        file.flush()
        os.fsync(file.fileno())
        with contextlib.suppress(FileExistsError):  # Another process wrote the same bytes.
            os.link(name, path.name, dst_dir_fd=folder, follow_symlinks=True)


def _in_huge_pages(memory: mmap.mmap) -> mmap.mmap:
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
