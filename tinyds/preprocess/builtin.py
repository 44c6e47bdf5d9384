"""The built-in corpus: real text that every machine has."""

import sysconfig
from pathlib import Path

CORPUS_BYTES = 4_000_000
_PACKAGES = ("asyncio", "email", "http", "json", "logging", "unittest", "urllib", "xml")


def standard_library_files() -> list[Path]:
    """About CORPUS_BYTES of the running Python's own source: its top-level modules, then packages if they are few."""
    root = Path(sysconfig.get_path("stdlib"))
    files: list[Path] = []
    total_bytes = 0
    for package in (".", *_PACKAGES):
        for path in sorted((root / package).glob("*.py")):
            if total_bytes >= CORPUS_BYTES:
                return files
            # These two describe the installation, and so differ between copies of one Python.
            if not path.name.startswith(("_sysconfigdata", "sitecustomize")):
                files.append(path)
                total_bytes += path.stat().st_size
    return files
