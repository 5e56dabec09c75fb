"""Replaces several files of a folder at once, so that after a failure or a kill it has all the old or all the new.

No file system renames several files together, so each name first becomes a symbolic link through `current`, which leads
to the old files. One rename turns `current` to the new files, and these then take the places of the links.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from .files import SETTINGS_FILES

_WORK = ".moe_ops-saving"
_WEIGHTS = re.compile(r"(model|adapter_model)(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _settle(folder: Path) -> None:
    """Puts the file that each link leads to in its place. This ends or undoes a save, also one that was killed."""
    for link in folder.iterdir():
        if link.is_symlink() and os.readlink(link) == f"{_WORK}/current/{link.name}":
            target = folder / _WORK / "current" / link.name
            os.replace(target, link) if os.path.lexists(target) else link.unlink()
    if (folder / _WORK).exists():
        shutil.rmtree(folder / _WORK)


def _outdated(folder: Path, new: list[str]) -> list[str]:
    """The old checkpoint's files that the new one does not overwrite."""
    kinds = {match[1] for match in map(_WEIGHTS.fullmatch, new) if match}
    names = [each.name for each in folder.iterdir() if each.name not in new and not each.is_dir()]
    is_weights = lambda name: (match := _WEIGHTS.fullmatch(name)) and match[1] in kinds  # noqa: E731
    return [name for name in names if is_weights(name) or (name in SETTINGS_FILES and "model" in kinds)]


def _link(target: str, link: Path, work: Path) -> None:
    os.symlink(target, work / "link")
    os.replace(work / "link", link)


def _commit(folder: Path, work: Path) -> None:
    new = sorted(os.listdir(work / "new"), key=lambda name: name in ("config.json", "adapter_config.json"))
    for path in (*(work / "new" / name for name in new), work / "new"):
        _flush(path)
    names = [*new, *_outdated(folder, new)]
    old = [name for name in names if os.path.lexists(folder / name)]
    if not old:  # nothing is a checkpoint until its config arrives, last
        for name in new:
            os.replace(work / "new" / name, folder / name)
        return
    (work / "old").mkdir()
    try:
        for name in old:
            path = folder / name
            os.symlink(path.resolve(), work / "old" / name) if path.is_symlink() else os.link(path, work / "old" / name)
        _link("old", work / "current", work)
    except OSError as error:
        raise OSError(
            error.errno,
            f"cannot replace the checkpoint safely without links ({error.strerror}); save to a new folder",
            str(folder),
        ) from error
    for name in names:
        _link(f"{_WORK}/current/{name}", folder / name, work)
    _flush(folder)
    _link("new", work / "current", work)
    _flush(work)


@contextlib.contextmanager
def replacing(destination: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields an empty folder. If the block ends well, its files replace the checkpoint in `destination`."""
    folder = Path(destination).absolute()
    made = [each for each in (folder, *folder.parents) if not each.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    work, lock = folder / _WORK, folder / f"{_WORK}.lock"
    try:
        with FileLock(lock):
            try:
                _settle(folder)
                (work / "new").mkdir(parents=True)
                yield work / "new"
                _commit(folder, work)
            finally:
                _settle(folder)
                lock.unlink(missing_ok=True)
        _flush(folder)
    except BaseException:
        with contextlib.suppress(OSError):
            for each in made:
                each.rmdir()
        raise
