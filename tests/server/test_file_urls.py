from pathlib import PurePosixPath, PureWindowsPath

import pytest

from foveal.server.file_urls import path_of


@pytest.mark.parametrize(
    ("url", "folder", "path"),
    [
        ("file:///C:/media/a%20b.png", PureWindowsPath("C:/media"), "C:/media/a b.png"),
        ("file://localhost/c:/media/a.png", PureWindowsPath("C:/media"), "c:/media/a.png"),
        ("file:a.png", PureWindowsPath("C:/media"), "C:/media/a.png"),
        ("file:////store/media/a.png", PureWindowsPath("//store/media"), "//store/media/a.png"),
        ("file:///C:/a.png", PurePosixPath("/media"), "/C:/a.png"),
    ],
)
def test_a_url_is_read_in_the_form_of_the_folders_system(url, folder, path):
    assert path_of(url, folder).as_posix() == path


@pytest.mark.parametrize(
    "url", ["file:////store/media/a.png", r"file:\\?\UNC\store\a", "file:///??/UNC/store/a"]
)
def test_another_share_is_refused_by_its_name_alone(url):
    with pytest.raises(ValueError):
        path_of(url, PureWindowsPath("C:/media"))
