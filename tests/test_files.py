import pickle
import threading

import pytest

from shuffledet import files
from shuffledet.errors import InputError
from shuffledet.files import atomic_write, csv_text, read_json, read_text, read_yaml

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(40))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "file.yaml"


def test_a_byte_order_mark_crlf_and_emoji_change_nothing(file):
    file.write_bytes("\ufeffa: 1  # 🙂\r\nb: [缺陷]\r\n".encode())
    assert read_yaml(file) == {"a": 1, "b": ["缺陷"]}


def test_as_text_keeps_scalars_as_typed(file):
    file.write_text("names: [no, 1, 007, 1.10, null]")
    assert read_yaml(file, as_text=True) == {"names": ["no", "1", "007", "1.10", "null"]}


def test_aliases_and_merges_work_and_keys_may_repeat_across_mappings(file):
    file.write_text("a: &a {x: 1, y: x}\nb: {<<: *a, x: 2}")
    assert read_yaml(file)["b"] == {"x": 2, "y": "x"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a: 1\nb: 2\na: 3", "line 3: 'a' is given twice, here and on line 1"),
        ("a:\n\tb: 1", "line 2: .*tabs"),
        ('a: "C:\\data"', "single quotes"),
        ("a: [1, 2\nb: 3", "line 2: is not valid YAML"),
        ("a: !!python/object/apply:print [ran]", "line 1: is not valid YAML"),
        ("a: !!float x", "float"),
        ("a: \x07", "is not valid YAML"),
        ("- 1", "key: value"),
        ("# nothing", "is empty"),
        ("a: " + "[" * 5000, "limit of 32 levels"),
        (BOMB, "counting aliases"),
        ("a: &a [*a]", "counting aliases"),
        ("#" * 2**20, "limit is 0.5 MB"),
        ("a: 1\nb: é".encode("cp1252"), "line 2: is not UTF-8"),
        ("a: 1".encode("utf-16"), "is not UTF-8"),
        ("a: 1".encode("utf-16-le"), "is not UTF-8"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_yaml_names_the_file_and_the_cause(file, content, cause):
    file.write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(InputError, match=f"file.yaml.*{cause}"):
        read_yaml(file)


@pytest.mark.parametrize(("text", "cause"), [('{\n"a": 1,\n}', "line 3"), ("[" * 10**5, "nested")], ids="ab")
def test_bad_json(file, text, cause):
    file.write_text(text)
    with pytest.raises(InputError, match=cause):
        read_json(file)


def test_a_file_past_its_limit_is_not_read(file, monkeypatch):
    monkeypatch.setattr(files, "MAX_JSON_BYTES", 2)
    file.write_text("[1]")
    with pytest.raises(InputError, match="holds 3 bytes; the limit"):
        read_json(file)


def test_a_missing_file_and_a_folder(file):
    with pytest.raises(InputError, match="is not a file"):
        read_text(file.parent)
    with pytest.raises(InputError, match=r"file\.yaml: cannot be read") as caught:
        read_text(file)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_atomic_write_keeps_the_old_file_until_the_new_one_is_whole(file):
    file.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(file) as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert file.read_text() == "old" and not temporary.exists()

    temporary.write_text("left by a killed process")
    with atomic_write(file) as temporary:
        assert temporary.suffix == ".yaml"
        temporary.write_text("new")
    assert file.read_text() == "new" and list(file.parent.iterdir()) == [file]


def test_csv_text_defuses_formulas_but_not_numbers():
    assert [csv_text(value) for value in ("=1+1", "@a", "cat", -1.5)] == ["'=1+1", "'@a", "cat", "-1.5"]


def test_a_write_outlasts_a_brief_reader(tmp_path):
    """On Windows, an open file cannot be replaced."""
    (path := tmp_path / "a.txt").write_text("old")
    with path.open() as reader, atomic_write(path) as temporary:
        temporary.write_text("new")
        threading.Timer(0.3, reader.close).start()
    assert path.read_text() == "new"
