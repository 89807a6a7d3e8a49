"""`pyembed quantize` on word2vec, GloVe and fastText files."""

import gzip
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from commands import MATRIX, refusal, run
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import pyembed as pe
from pyembed._interchange import conversion, word_files
from pyembed._interchange.text import MAX_LINE_BYTES
from pyembed._interchange.word_layout import Block
from pyembed.cli import _quality

QUANTIZE = "quantize my.bin out --format fp32"
WORDS = [f"wörd{number}" for number in range(len(MATRIX))]
quick = settings(
    max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(conversion, "_VALUES_PER_STEP", 64 * 7)
    monkeypatch.setattr(word_files, "_BYTES_PER_READ", 5003)


def put(content):
    """In a string, a slash stands for a newline."""
    is_text = isinstance(content, str)
    Path("my.bin").write_bytes(content.replace("/", "\n").encode() if is_text else content)


def read(content, options=""):
    put(content)
    report = run(f"{QUANTIZE} {options}")
    loaded = pe.load("out", verify=True)
    assert list(loaded) == ["vectors", "words"]
    words = loaded["words"].keys().tolist()
    assert loaded["words"].rows(words).tolist() == list(range(len(loaded["vectors"])))
    return words, loaded["vectors"].dequantize(), report


def as_text(words, matrix, header=True):
    lines = [" ".join([word, *map(str, row)]) for word, row in zip(words, matrix, strict=True)]
    return "\n".join(["{} {}".format(*matrix.shape)] * header + lines).encode()


def as_binary(words, matrix, ending=b"\n"):
    records = zip(words, np.asarray(matrix, "f4"), strict=True)
    body = b"".join(word.encode() + b" " + row.tobytes() + ending for word, row in records)
    return b"%d %d\n" % np.shape(matrix) + body


@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
@pytest.mark.parametrize(
    "content",
    [
        as_text(WORDS, MATRIX),
        as_text(WORDS, MATRIX.astype("f8"), header=False),
        as_binary(WORDS, MATRIX),
        as_binary(WORDS, MATRIX, b""),
    ],
    ids=["word2vec", "GloVe", "binary", "binary without newlines"],
)
def test_each_kind(content, pack):
    words, values, report = read(pack(content))
    assert words == WORDS
    assert_array_equal(values, MATRIX)
    assert "Warning" not in report


@pytest.mark.parametrize(
    "text",
    [
        "2 2/x 1 1/y 10 10",
        "x 1 1/y 10 10",
        "2 2 /x 1 1 /y 10 10 /",
        "2 2\r/x 1 1 \r/y 10 10\r/",
        "2 2\rx 1 1\ry 10 10\r",
        "x 1 1\ry 10 10",
        "x 1.0\t1.0/y 10.0\t10.0",
        "\ufeff2 2/x 1 1/y 10 10",
        "\ufeffx 1 1/y 10 10",
        "/2\t2//x\t1\t1/ /y   10  10///",
        "/x +1. .1e1/y 1E+1 000010.000000000000000000000000",
    ],
)
def test_spellings_of_one_file(text):
    words, values, report = read(text)
    assert (words, values.tolist()) == (["x", "y"], [[1, 1], [10, 10]])
    assert "Warning" not in report


@pytest.mark.parametrize(("header", "place"), [("3 2/", 0), ("3 2/", 1), ("", 1), ("", 0)])
@pytest.mark.parametrize(
    "word",
    [
        *("ice tea", ". . .", "a\u00a0b", "\u00a0", "a\u2028b", "\x85", "\x0c", " ", "", " a"),
        *("route 66", "42", "nan", '"', "{", "#", "a\x1b", "z" * 900),
    ],
    ids=lambda word: ascii(word[:9]),
)
def test_the_last_fields_are_the_vector(header, place, word):
    if not (header or place or word.strip(" \x0c")):
        place = 2  # or its line would be a header
    expected = ["x", "y"]
    expected.insert(place, word)
    words, values, report = read(header + "".join(f"{each} 1 10/" for each in expected))
    assert (words, values.tolist()) == (expected, [[1, 10]] * 3)
    assert ("words that end in a number" in report) == (word == "route 66")


@pytest.mark.parametrize("write", [as_text, as_binary])
def test_a_repeated_word_keeps_its_first_vector(write):
    words, values, report = read(write("xxy", np.float32([[1, 1], [10, 10], [100, 100]])))
    assert (words, values[:, 0].tolist()) == (["x", "y"], [1, 100])
    assert "Warning: my.bin has repeated keys, such as 'x' in" in report
    words, values, report = read(write([WORDS[n // 2 % 100] for n in range(300)], MATRIX))
    assert words == WORDS[:100]
    assert_array_equal(values, MATRIX[:200:2])
    assert "repeats (200)" in report


@pytest.mark.parametrize("ending", [b"", b"\n"])
@pytest.mark.parametrize("start", [b"\n\0\x80?", b"\n\n\n\n", b"    ", b"1 1\n", b"\r\n ?"])
def test_binary_vectors_that_look_like_text(start, ending):
    matrix = np.frombuffer((start + b"\0\0 A") * 2, "f4").reshape(2, 2)
    words, values, _ = read(as_binary("xy", matrix, ending))
    assert words == ["x", "y"]
    assert_array_equal(values, matrix)


def test_words_may_all_be_ids():
    assert read("7 1 1/007 10 10")[0] == ["7", "007"]


def test_the_error_of_a_large_file_is_estimated(monkeypatch):
    monkeypatch.setattr(_quality, "_FULLY_MEASURED", 1000)
    _, values, report = read(as_binary(WORDS, MATRIX), "--format int4")
    exact = np.linalg.norm(values - MATRIX) / np.linalg.norm(MATRIX)
    assert float(report.splitlines()[-1].split()[5]) == pytest.approx(exact, 0.05)


def test_no_words():
    words, values, _ = read("0 5/")
    assert (words, values.shape) == ([], (0, 5))


def test_other_encodings():
    content = "2 2\nx 1 1\ncafé 1 1".encode("latin-1")
    put(content)
    assert r"line 3: the word b'caf\xe9' is not utf-8; give --encoding" in refusal(QUANTIZE)
    assert read(content, "--encoding latin-1")[0] == ["x", "café"]
    halves = b"a\xc3 1 1\n\xa9b 1 1"  # which are valid together
    assert read(halves, "--encoding UTF8:replace")[0] == ["a\ufffd", "\ufffdb"]
    assert "does not extend ASCII" in refusal(f"{QUANTIZE} --encoding utf-16")
    assert "not a known encoding" in refusal(f"{QUANTIZE} --encoding utf-9")


def test_after_tabs_a_word_may_end_in_any_number():
    words, values, report = read("aisle 7\t1.5\t2.5/web 2.0\t10.5\t20.5/")
    assert (words, values.tolist()) == (["aisle 7", "web 2.0"], [[1.5, 2.5], [10.5, 20.5]])
    assert "Warning" not in report


@pytest.mark.parametrize("first", ["word\t0\t1", "word 1 2", "0 1 2", "word x y", "x y"])
def test_a_header_is_no_word(first):
    put(content := f"{first}/tea 1.5 2.5/rye 10.5 20.5/")
    if first != "0 1 2":
        assert "give --header or --no-header" in refusal(QUANTIZE)
    assert read(content, "--header")[0] == ["tea", "rye"]


def test_a_word_that_looks_like_a_header():
    assert read("word 0 1/tea 1.5 2.5/", "--no-header")[0] == ["word", "tea"]


@pytest.mark.parametrize("style", ["{!r}", "{:.6f}", "{:.5e}"])
def test_a_file_that_stops_inside_its_last_number(style):
    rows = [*(MATRIX[:20, :3] / 10).tolist(), [0.25, 0.5, 1.5e-05]]
    text = "".join(f"w{n} {' '.join(map(style.format, row))}/" for n, row in enumerate(rows))
    assert len(read(text[:-1])[0]) == 21
    put(text[:-5])
    assert "may be truncated" in refusal(QUANTIZE)


@pytest.mark.parametrize("ending", [b"", b"\n"])
@pytest.mark.parametrize("word", ["vitamin c", "ice tea", "new york city", "thé vert"])
def test_a_space_in_a_binary_word_is_named(word, ending):
    for start in range(0, 60, 3):
        put(as_binary(["rye", word, "oat"], MATRIX[start : start + 3, :8], ending))
        assert "record 2: its word seems to go on" in refusal(QUANTIZE)


@pytest.mark.parametrize("dim", [1, 2, 3, 16])
def test_sound_binary_words_are_not_suspected(dim):
    matrix = np.random.default_rng(dim).standard_normal((5000, dim), "f4")
    content = as_binary([f"A{number}" for number in range(5000)], matrix, b"")
    assert_array_equal(read(content)[1], matrix)


BINARY = as_binary("xy", [[1, 1], [10, 10]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("3 2/x 1 1/y 10 10", "gives 3 words, but it holds 2"),
        ("1 2/x 1 1/y 10 10", "gives 1 words, but it holds 2"),
        ("2 2/x 1 1/y 10", "line 3: it needs a word and 2 values"),
        ("2 2/x 1/y 10 10", "line 2: it needs a word and 2 values"),
        ("x 1 1//y 10", "line 3: it needs"),
        ("x 1/y 1 1/z 1 1", "line 1: it needs"),
        ("2 2/x 1 1 1/y 1 1 1", "more values in many lines than the 2"),
        ("x 1 2 3/" * 200 + "y 1 2 3 4 5 6/" * 200, "line 201: it has more values than the 3"),
        ("x 1 2/" * 200 + "y 1 2 3/" * 200, "more values in many lines"),
        ("x 1 1/y 1 1/z 1.5 1 1/", "line 3: it has more values than the 2"),
        ("tea 1.5 2.5/rye 10.5 1.5", "may be truncated"),
        ("tea,1.5 2.5/rye,10.5 20.5/", "words like 'tea,1.5'"),
        ("1\ttea\t1.5/2\trye\t10.5/", "seem to hold other columns"),
        ("tea, 1.5, 2.5/rye, 10.5, 20.5/", "--source-format 'csv'"),
        ("tea;1,5;2,5/rye;10,5;20,5/", "--source-format 'csv'"),
        ("id,embedding/tea,[1.5 2.5 3.5]/", "--source-format 'csv'"),
        ('{"id": "tea", "embedding": [1.5, 2.5]}/', "--source-format 'jsonl'"),
        (" " * 1750 + "1" * 1750, "is truncated, damaged or not"),
        ("2 2/x 1,5 2,5/y 1 1", "line 2: '1,5' has a comma"),
        ("x 1 1/y 1 1/z 1 1x", "line 3: '1x' is not a number"),
        ("x 1 1/y nan 1", "line 2: 'nan' is not a finite"),
        ("x 1 1/y 1e39 1", "line 2: '1e39' is not a finite"),
        ("99999999999999999999 2/x 1 1", "4,294,967,295"),
        ("1 2000000000/x 1 1", "65,536"),
        ("-1 2/x 1 1", "gives -1 words"),
        ("0.5 1 1/1 10 10", "only numbers, and no words"),
        ("1 0/x", "gives 0 values"),
        ("x" + " 1" * 70_000, "65,536"),
        ("x" + " 1" * MAX_LINE_BYTES, "the limit"),
        ("x 1 1/" + "y" * (MAX_LINE_BYTES + 1), "line 2: it is over 4,194,304 bytes"),
        (BINARY[:-3], "record 2: the file ends inside it"),
        (b"3" + BINARY[1:], "gives 3 words, but it holds 2"),
        (b"1" + BINARY[1:], "gives 1 words, but it holds 2"),
        (BINARY.replace(b"2 2", b"2 1"), "not 1 float32 values"),
        (as_binary("xy", [[1, 1], [np.inf, 1]]), "row 1"),
        (gzip.compress(BINARY, mtime=0)[:-9], "truncated or damaged gzip"),
        (gzip.compress(b"\x93NUMPY", mtime=0), "unpack it first"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_wrong_files(content, message):
    put(content)
    line = refusal(QUANTIZE)
    assert line.startswith("Error: my.bin")
    assert message in line


@quick
@given(
    value=st.floats(-3e38, 3e38) | st.floats(-1, 1),
    style=st.sampled_from(["{!r}", "{:.6f}", "{:.5g}", "{:+.18E}", "{:.60f}"]),
)
def test_numbers_are_read_as_python_reads_them(value, style):
    line = f"x {style.format(value)}".encode()
    block = Block(1, 1, len(line))
    block.records.read_text(memoryview(line), ord("\n"), True)
    assert block.records.count == 1
    assert block.values.tobytes() == np.float32(float(line[2:])).tobytes()


@quick
@given(
    content=st.sampled_from([BINARY, b"2 2\nx 1 1.5\ny 1e1 -1\n", b"x 1 1\ny 1 1"]),
    at=st.integers(0, 30),
    cut=st.integers(0, 3),
    new=st.binary(max_size=2) | st.sampled_from([b" ", b"\n", b"e", b"-", b".", b"\r"]),
)
def test_any_damage_gives_a_table_or_one_line(content, at, cut, new):
    try:
        words, values, _ = read(content[:at] + new + content[at + cut :])
    except AssertionError:
        assert "my.bin" in refusal(QUANTIZE)
    else:
        assert len(words) == len(values)


def test_memory_does_not_grow_with_the_vectors(monkeypatch):
    monkeypatch.setattr(word_files, "_BYTES_PER_READ", 1 << 20)
    monkeypatch.setattr(conversion, "_VALUES_PER_STEP", 1 << 18)
    peaks = []
    for count in 2000, 6000:
        put(as_binary(list(map(str, range(count))), np.ones((count, 2000), "f4")))
        tracemalloc.start()
        run(QUANTIZE)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 2_000_000  # the vectors grew by 32 MB
