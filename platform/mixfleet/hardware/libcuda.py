"""Which libcuda a process would load, and how to make that the host's.

CUDA images carry a `compat` copy so that they run on older drivers. On a newer driver that copy fails
with error 803, and it is often first on the loader's path.
"""

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mixfleet.hardware.drivers import version
from mixfleet.state import cache_dir

_NAME = "libcuda.so.1"
_SYSTEM_FOLDERS = ("/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib64", "/usr/lib")
_DRIVER_LIBRARIES = (
    "libcuda.so*",
    "libnvidia-ptxjitcompiler.so*",
    "libnvidia-nvvm*.so*",
    "libcudadebugger.so*",
)


@dataclass(frozen=True)
class Library:
    folder: Path
    version: str | None


@dataclass(frozen=True)
class Shadowing:
    """A library older than the driver, which the loader would take."""

    stale: Library
    driver: str
    host: Library | None

    def __str__(self) -> str:
        return (
            f"{self.stale.folder / _NAME} is version {self.stale.version}, older than the driver's "
            f"{self.driver}, and comes first on the loader path, so CUDA fails with error 803"
        )


def libraries(env: Mapping[str, str]) -> list[Library]:
    """In the order that the loader tries them."""
    folders = [*filter(None, env.get("LD_LIBRARY_PATH", "").split(":")), *_cached_folders(), *_SYSTEM_FOLDERS]
    return [_library(Path(folder)) for folder in dict.fromkeys(folders) if os.path.exists(f"{folder}/{_NAME}")]


def shadowing(driver: str, env: Mapping[str, str]) -> Shadowing | None:
    """A copy newer than the driver is a shim that the driver needs, and is left alone."""
    found = libraries(env)
    if not found or found[0].version is None or version(found[0].version) >= version(driver):
        return None
    return Shadowing(found[0], driver, next((library for library in found if library.version == driver), None))


def with_host_library(found: Shadowing, env: Mapping[str, str]) -> dict[str, str]:
    assert found.host
    path = [folder for folder in env.get("LD_LIBRARY_PATH", "").split(":") if folder]
    if "compat" in found.stale.folder.parts:
        path = [folder for folder in path if Path(folder) != found.stale.folder]
    if libraries({"LD_LIBRARY_PATH": ":".join(path)})[0] != found.host:
        # Putting the host's whole folder first would shadow the engine's other libraries too.
        links = cache_dir() / "libcuda" / f"{found.driver}{found.host.folder}".replace("/", "_")
        links.mkdir(parents=True, exist_ok=True)
        for library in (file for pattern in _DRIVER_LIBRARIES for file in found.host.folder.glob(pattern)):
            with contextlib.suppress(FileExistsError):
                (links / library.name).symlink_to(library)
        path.insert(0, str(links))
    return {**env, "LD_LIBRARY_PATH": ":".join(path)}


def _library(folder: Path) -> Library:
    names = [(folder / _NAME).resolve().name, *(file.name for file in folder.glob("libcuda.so.*.*"))]
    found = next(filter(None, (re.fullmatch(r"libcuda\.so\.(\d{3,}(?:\.\d+)+)", name) for name in names)), None)
    return Library(folder, found[1] if found else None)


def _cached_folders() -> list[str]:
    ldconfig = shutil.which("ldconfig", path=f"{os.environ.get('PATH', '')}:/sbin:/usr/sbin")
    if ldconfig is None:
        return []
    listing = subprocess.run([ldconfig, "-p"], capture_output=True, text=True, check=False).stdout
    return re.findall(r"libcuda\.so\.1 \([^)]*64[^)]*\) => (.+)/libcuda\.so\.1$", listing, re.MULTILINE)
