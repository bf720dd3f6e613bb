import sys
from types import ModuleType

import pytest

from rl_core import InputError
from rl_core.user_code import forget_user_file, import_user_module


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


def test_a_helper_of_the_calling_program_is_neither_used_nor_replaced(source, monkeypatch):
    monkeypatch.setitem(sys.modules, "namesake", theirs := ModuleType("namesake"))
    source("namesake.py", "VALUE = 3")
    assert import_user_module(source("mine.py", "from namesake import VALUE")).VALUE == 3
    assert sys.modules["namesake"] is theirs


def test_files_in_two_folders_have_their_own_helpers_and_share_a_package_above_them(source):
    source("registry/__init__.py", "NAMES = []")
    for name in "ab":
        source(f"{name}/layers.py", f"NAME = {name!r}")
        path = source(f"{name}/model.py", "import layers, registry\nregistry.NAMES.append(layers.NAME)")
        module = import_user_module(path)
    assert module.registry.NAMES == ["a", "b"]


@pytest.mark.parametrize("statement", ["from edited import VALUE", "from .edited import VALUE"])
def test_a_forgotten_file_is_read_again_with_its_edited_helper(source, statement):
    path = source("loss.py", statement)
    for value in (1, 22):
        source("edited.py", f"VALUE = {value}")
        forget_user_file(path)
        assert value == import_user_module(path).VALUE
