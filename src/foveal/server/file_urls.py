"""The path that a file: URL names."""

import re
from pathlib import PurePath, PureWindowsPath
from urllib.parse import unquote


def path_of(url: str, folder: PurePath) -> PurePath:
    """A relative path starts from `folder`. Raises ValueError for a network share that does not hold it."""
    name = unquote(url[len("file:") :].removeprefix("//localhost").removeprefix("//"))
    if not isinstance(folder, PureWindowsPath):
        return folder / name
    path = folder / re.sub(r"^/(?=[A-Za-z]:)", "", name)  # as in file:///C:/photos
    # Even to resolve such a path, Windows would connect to that machine, and log in as the server's user.
    if path.drive.lower() != folder.drive.lower() and not re.fullmatch("[A-Za-z]:", path.drive):
        raise ValueError("it is on another share")
    if path.parts[1:2] == ("??",):  # another way to write any device or share
        raise ValueError("it names a device")
    return path
