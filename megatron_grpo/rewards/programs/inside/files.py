"""Keep the two sandboxes' /tmp alike, for tests that hand the program a file or look at one that it wrote."""

# By name, so that tests which patch these functions do not reach them here.
from io import FileIO
from os import makedirs, rmdir, scandir, stat, unlink
from os.path import normpath

_ROOT = "/tmp/"
_DEVICE = stat(_ROOT).st_dev
_MODULES = (".py", ".pyc", ".so", ".pth", ".zip")  # The tests' process must not come to import the program's files.
Change = tuple[str, bytes | bool]
"""A path, and the file's content, or True for a folder, or False for something that was removed."""


class Files:
    def __init__(self) -> None:
        self._known = _listing(_ROOT)

    def changes(self) -> tuple[Change, ...]:
        now = _listing(_ROOT)
        changes: list[Change] = [(path, False) for path in reversed(self._known) if path not in now]
        for path, content in now.items():
            if self._known.get(path) != content:
                changes.append((path, content))
        self._known = now
        return tuple(changes)

    def apply(self, changes: tuple[Change, ...], trusted: bool) -> None:
        for path, content in changes:
            if not normpath(path).startswith(_ROOT) or (not trusted and normpath(path).endswith(_MODULES)):
                continue
            if content is True:
                makedirs(path, exist_ok=True)
            elif isinstance(content, bytes):
                with FileIO(path, "w") as file:
                    file.write(content)
            elif path in self._known:
                remove = rmdir if self._known[path] is True else unlink
                remove(path)
        if changes:
            self._known = _listing(_ROOT)


def _listing(folder: str) -> dict[str, bytes | bool]:
    """Each folder comes before what it holds. Libraries that are mounted in /tmp are on another device."""
    found: dict[str, bytes | bool] = {}
    try:
        entries = list(scandir(folder))
    except PermissionError:
        return found
    for entry in entries:
        if entry.is_symlink() or entry.stat().st_dev != _DEVICE:
            continue
        if entry.is_dir():
            found[entry.path] = True
            found |= _listing(entry.path)
        elif entry.is_file() and entry.stat().st_mode & 0o400:
            with FileIO(entry.path) as file:
                found[entry.path] = file.readall()
    return found
