"""Specs as people type them in YAML, with their mistakes, and files that are meant to do harm."""

import numpy as np
import pytest
from support import noise, write

from dali_cosmo import Samples, Spec, SpecError

CLEAN = """\
files: [a.h5]
fields:
  x:
    dataset: group/v
    axes: nxyc
    channels: [1]
    normalize: [{scale: 0.001}]
crop: {x: 2, y: 2}
symmetry: {flip: xy}
"""


def load(folder, content):
    """Load a spec from text, or from the bytes of a file."""
    if isinstance(content, str):
        content = content.encode()
    path = folder / "spec.yaml"
    path.write_bytes(content)
    return Spec.load(path)


def clean_with(replacements):
    text = CLEAN
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    return text


OTHER_SPELLINGS = {
    "bom": "\ufeff" + CLEAN,
    "utf-16": CLEAN.encode("utf-16"),
    "crlf": clean_with({"\n": "\r\n"}),
    "tab after a colon": clean_with({"axes: ": "axes:\t"}),
    "tab before a comment": clean_with({"nxyc\n": "nxyc\t# channels last\n"}),
    "tab at a line's end": clean_with({"nxyc\n": "nxyc\t\n"}),
    "exponent": clean_with({"0.001": "1e-3"}),
    "exponent with no whole part": clean_with({"0.001": ".1e-2"}),
    "leading slash": clean_with({"group/v": "/group/v"}),
    "capitals": clean_with({"nxyc": "NXYC", "{x: 2, y": "{X: 2, Y", "flip: xy": "flip: [Y, X]"}),
    "no lists": clean_with({"[1]": "1", "[a.h5]": "a.h5", "[{scale: 0.001}]": "{scale: 0.001}"}),
    "float and null": clean_with({"x: 2,": "x: 2.0,"}) + "labels:\n",
}


@pytest.mark.parametrize("spelling", OTHER_SPELLINGS)
def test_other_spellings_give_the_same_spec(tmp_path, spelling):
    assert load(tmp_path, OTHER_SPELLINGS[spelling]) == load(tmp_path, CLEAN)


@pytest.mark.parametrize("name", ["no", "on", "y", "2019-01-01", "12:30", "0x10", "1_0.5", "="])
def test_a_name_needs_no_quotes_although_some_readers_take_it_for_a_value(tmp_path, name):
    spec = load(tmp_path, clean_with({"group/v": name}))
    assert spec.to_dict()["fields"]["x"]["dataset"] == name


@pytest.mark.parametrize(("written", "number"), [("010", 10), ("1_000", 1000), ("1e3", 1000)])
def test_whole_numbers_are_decimal(tmp_path, written, number):
    spec = load(tmp_path, f"{CLEAN}epoch_size: {written}\n")
    assert spec.to_dict()["epoch_size"] == number


def test_urls_and_globs_need_no_quotes_inside_brackets(tmp_path):
    text = clean_with({"a.h5": "s3://bucket/a.h5, /data/run?.h5"})
    keys = load(tmp_path, text + "storage: {endpoint: http://localhost:9000}\n").to_dict()
    assert keys["files"] == ["s3://bucket/a.h5", "/data/run?.h5"]
    assert keys["storage"] == {"endpoint": "http://localhost:9000"}


ANCHORED_FIELDS = """\
files: a.h5
fields:
  plain: &plain {dataset: v, axes: nxy, pad: 1}
  scaled: &scaled {dataset: v, axes: nxy, normalize: [log]}
  same: &same {<<: *plain}
  wider: &wider {<<: *plain, pad: 2}
"""


@pytest.mark.parametrize(
    ("field", "expected"),
    [
        ("{pad: 3, <<: *plain}", {"pad": 3}),
        ("{<<: *scaled, <<: *plain}", {"pad": 1, "normalize": ["log"]}),
        ("{<<: *plain, <<: *wider}", {"pad": 2}),
        ("{<<: [*scaled, *plain]}", {"pad": 1, "normalize": ["log"]}),
        ("{<<: [*wider, *same]}", {"pad": 2}),
        ("{<<: [*same, *wider]}", {"pad": 1}),
    ],
)
def test_no_merged_key_is_lost_and_the_right_one_wins(tmp_path, field, expected):
    spec = load(tmp_path, f"{ANCHORED_FIELDS}  merged: {field}\n")
    assert spec.to_dict()["fields"]["merged"] == {"dataset": "v", "axes": "nxy", **expected}


@pytest.mark.parametrize("files", ["Tvir[4, 6] é.h5", "Tvir[4, 6]*.h5", "$HERE/T*", "~/T*.h5"])
def test_awkward_paths(tmp_path, monkeypatch, files):
    folder = tmp_path / "run [1] ü"
    folder.mkdir()
    values = noise((3, 4, 4, 2), "f4")
    write(folder / "Tvir[4, 6] é.h5", {"group/v": values})
    monkeypatch.setenv("HERE", str(folder))
    monkeypatch.setenv("HOME", str(folder))
    spec = load(folder, clean_with({"a.h5": f"'{files}'"}))
    np.testing.assert_allclose(Samples(spec)[2]["x"], values[2, ..., 1:] / 1000, rtol=1e-6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("crop:", "files: b.h5\ncrop:", "line 8: duplicate key 'files', first given on line 1"),
        ("    axes", "    <<: {pad: 1}\n    dataset: w\n    axes", "line 6: duplicate key 'data"),
        (
            "    axes",
            "    <<: base\n    axes",
            "line 5: expected a mapping or list of mappings for",
        ),
        ("    axes", "\taxes", "line 5: the line is indented with a tab"),
        ("files: ", "files:\xa0", "line 1: the line holds a no-break space"),
        ("files: ", "```yaml\nfiles: ", "line 1: ``` belongs to Markdown"),
        ("    axes", "    axis", "line 5: fields.x.axis: unknown key. Did you mean 'axes'"),
        ("symmetry", "symetry", "line 9: symetry: unknown key. Did you mean 'symmetry'"),
        ("{scale", "{scal", "line 7: fields.x.normalize.0: 'scal' is not a step.*'scale'"),
        ("[1]", "[1", "line 7: .*starts on line 6"),
        ("nxyc", "nxxc", "line 5: fields.x.axes: 'nxxc' is not a row of axes"),
        ("flip: xy", "flip: xz", "line 9: symmetry.flip: z is not among the delivered axes"),
        ("  x:", "  valid:", "line 3: fields.valid: .*reserved"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_line(tmp_path, old, new, message):
    with pytest.raises(SpecError, match=f"spec.yaml, {message}"):
        load(tmp_path, clean_with({old: new}))


def alias_bomb():
    """Thirteen lines that stand for 9 ** 13 values."""
    lines = ["a0: &a0 [x, x, x, x, x, x, x, x, x]"]
    for level in range(1, 13):
        aliases = ", ".join([f"*a{level - 1}"] * 9)
        lines.append(f"a{level}: &a{level} [{aliases}]")
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param(alias_bomb(), "1,000,000 values", id="aliases"),
        pytest.param("a: &a [*a]", "1,000,000 values", id="loop"),
        pytest.param("a: " + "[" * 100_000, "32 levels", id="depth"),
        pytest.param("#" * 2**23 + "\n" + CLEAN, "over 8 MiB", id="size"),
        pytest.param(
            "files: !!python/object/apply:os.mkdir [ran]", "line 1: .*constructor", id="code"
        ),
        pytest.param("", "key: value", id="empty"),
    ],
)
def test_limits_and_safety(tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SpecError, match=message):
        load(tmp_path, text)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("files: [&a LONG" + ", *a" * 100 + "]", "line 2: over the limit of 8 MiB, with aliases"),
        ("files: [&a LONG, *a]", "has 1,000,000 characters"),
        ("files: a.npy\n? LONG\n: 1", "unknown key"),
        ("files: a.npy\nlabels: {y: {capture: c, normalize: LONG}}", "is not a step"),
    ],
    ids=["aliases", "path", "key", "step"],
)
def test_a_huge_string_gets_a_short_error(tmp_path, text, message):
    text = "fields: {x: {axes: x}}\n" + text.replace("LONG", "a" * 10**6)
    with pytest.raises(SpecError, match=message) as refusal:
        load(tmp_path, text)
    assert len(str(refusal.value)) < 2100
