import sys

import pytest

from rl_core import InputError
from rl_core.user_code import import_user_module


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(name, text):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        return str(path)

    return write


def test_a_file_is_imported_once_and_finds_its_neighbours(source):
    source("a_neighbour.py", "VALUE = 3")
    path = source("mine.py", "from a_neighbour import VALUE")
    assert import_user_module(path).VALUE == 3
    assert import_user_module(path) is import_user_module(path)


def test_files_of_one_name_hide_neither_each_other_nor_an_installed_module(source):
    modules = [import_user_module(source(f"{name}/json.py", f"NAME = {name!r}")) for name in "ab"]
    assert [module.NAME for module in modules] == ["a", "b"]
    assert import_user_module("json").dumps(1) == "1"


@pytest.mark.parametrize(
    ("text", "cause"), [("1 / 0", "ZeroDivisionError"), ("raise SystemExit", "SystemExit")]
)
def test_a_file_that_fails_is_named_and_not_kept_half_imported(source, text, cause):
    path = source("failing.py", text)
    for _ in range(2):
        with pytest.raises(InputError, match=rf"cannot import .*failing\.py: {cause}"):
            import_user_module(path)
