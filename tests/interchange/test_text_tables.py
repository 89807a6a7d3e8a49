"""CSV, TSV and JSON Lines files, as people and their programs save them."""

import csv
import gzip
import io
import json
import warnings
from pathlib import Path

import numpy as np
import pytest
from commands import MATRIX, TEA_AND_RYE, contents, refusal, run, write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import pyembed as pe
from pyembed._interchange import text

BODY = "tea,1.5,2.5/rye,10.5,20.5/"
CSV = "word,d0,d1/" + BODY
TEA, RYE = '{"id": "tea", "embedding": [1.5, 2.5]}', '{"id": "rye", "embedding": [10.5, 20.5]}'
quick = settings(
    max_examples=100, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(content, name="t.csv"):
    """In a string, a slash stands for a newline."""
    write({name: content.replace("/", "\n").encode() if isinstance(content, str) else content})
    return name


def wrong(content, name="t.csv", options=""):
    return refusal(f"quantize {put(content, name)} out --format fp32 {options}")


@pytest.mark.parametrize(
    "content",
    [
        *(CSV, BODY, CSV[:-1], "\ufeff" + CSV, "\ufeff" + BODY),
        *(CSV.replace(",", separator) for separator in (";", "\t", "|", ", ")),
        *(CSV.replace("/", ending) for ending in ("\r/", "\r", "//", ",/", "/,,/", "/  /")),
        BODY.replace(",", ", "),
        CSV.replace(",", ";").replace(".", ","),
        '"word","d0","d1"/"tea","1.5","2.5"/"","",""/"rye","10.5","20.5"/',
        *(f"{header}/{BODY}" for header in ('"","V1","V2"', '"V1","V2"', "word,0,1", ",0,1")),
        *(f"{header}/{BODY}" for header in ("WORD , D0 , D1 ", "id,x,y", "# word,a,b")),
        *(f"{title}/{CSV}" for title in ("Vectors", "Vectors,,/,,", "# a, b/# c", "Rows,2")),
        "sep=;/" + CSV.replace(",", ";"),
        "d10,d9,word/2.5,1.5,tea/20.5,10.5,rye/",
        "1.5,2.5,tea/10.5,20.5,rye/",
        ",word,d0,d1/0,tea,1.5,2.5/1,rye,10.5,20.5/",
        'word,text,d0,d1/tea,"a, ""b""/c",1.5,2.5/rye,5" nail,10.5,20.5/',
        'word,text,d0,d1/tea,"a/b, c",1.5,2.5/rye,"d/" ,10.5,20.5/',
        'word,d0,d1,text/tea,1.5,2.5,"a/b, c, d, e"/rye,10.5,20.5,"/"/',
        'id,text,embedding/tea,"a,/b, c,/d","[1.5, 2.5]"/rye,"a, 1/b, c, 2/d","[10.5, 20.5]"/',
        "word,d0,d1,tags/tea,1.5,2.5,12|7/rye,10.5,20.5,4;9|3/",
        'id,embedding/tea,"[1.5, 2.5]"/rye,"[10.5, 20.5]"/',
        'id,n,embedding/tea,3,"{1.5,2.5}"/rye,4,"{10.5,20.5}"/',
        'tea,[1.5 2.5]/rye,"[10.5/ 20.5 ]"/',
        'tea,"[np.float32(1.5), np.float32(2.5)]"/rye,"[np.float32(10.5), np.float32(20.5)]"/',
        'id,n,v/tea,3,"tensor([1.5, 2.5])"/rye,4,"array([[10.5,/ 20.5]], dtype=float32)"/',
        "0,1,2/" + BODY,
        "tea\t1.5,2.5/rye\t10.5,20.5/",
        "tea\t[1.5, 2.5]/rye\t[10.5, 20.5]/",
        gzip.compress(CSV.replace("/", "\n").encode(), mtime=0),
    ],
    ids=ascii,
)
def test_spellings_of_one_csv_file(content):
    assert contents(pe.read(put(content))) == TEA_AND_RYE


@pytest.mark.parametrize(
    "content",
    [
        *(f"{TEA}{ending}{RYE}" for ending in ("/", "\r/", "\r", "// /")),
        f"\ufeff{TEA}/{RYE}/",
        TEA + '/{"embedding": [10.5, 20.5], "more": {"a": ["[[\\""]}, "id": "rye"}/',
        '{"id": "tea", "embedding": "[1.5, 2.5]"}/{"id": "rye", "embedding": "[10.5, 20.5]"}',
        '{"id": "tea", "embedding": ["1.5", "2.5"]}/{"id": "rye", "embedding": ["10.5", "20.5"]}',
        '{"id": "tea", "0": 1.5, "1": 2.5, "x": "a"}/{"id": "rye", "0": 10.5, "1": 20.5, "x": 1}',
    ],
    ids=ascii,
)
def test_spellings_of_one_json_lines_file(content):
    assert contents(pe.read(put(content, "t.jsonl"))) == TEA_AND_RYE


def test_text_is_told_by_its_suffix_or_by_an_option():
    for name in "T.CSV", "t.tsv", "t.csv.gz":
        assert contents(pe.read(put(CSV, name))) == TEA_AND_RYE
    assert "--source-format 'csv'" in wrong(CSV, "t.txt")
    assert contents(pe.read("t.txt", source_format="csv")) == TEA_AND_RYE
    assert "--source-format 'words'" in wrong(BODY.replace(",", " "))
    assert contents(pe.read("t.csv", source_format="words")) == TEA_AND_RYE
    assert "--source-format 'jsonl'" in wrong(f"{TEA}/{RYE}")
    assert contents(pe.read("t.csv", source_format="jsonl")) == TEA_AND_RYE


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_asked_for(encoding):
    assert "--encoding" in wrong("word,x\nthé,1.5\n".encode(encoding))
    assert contents(pe.read("t.csv", encoding=encoding)) == {"thé": [1.5]}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("7 -8", [7, -8]),
        (f"7 {2**64 - 1}", [7, 2**64 - 1]),
        *((keys, keys.split()) for keys in ("7 007", "7 1e3", f"7 {2**64}", "NA null", "nan 1.0")),
        ("2024-01-01 2024-01-02", ["2024-01-01", "2024-01-02"]),
    ],
)
def test_keys_are_integers_only_if_nothing_is_lost(keys, expected):
    put("id,x/" + "".join(f"{key},0.5/" for key in keys.split()))
    assert list(pe.read("t.csv")["id"]) == expected
    assert list(pe.read("t.csv", key_type="str")["id"]) == keys.split()


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("7,1.5/8,2.5/", {"key": "words"}, {7: [1.5], 8: [2.5]}),
        ("7,1.5/8,2.5/", {"tensors": "*"}, {0: [7, 1.5], 1: [8, 2.5]}),
        ("tea,1,2/rye,0.5,3/", {"header": False}, {"tea": [1, 2], "rye": [0.5, 3]}),
        ("0,1/0.5,3/", {"header": True}, {0: [0.5, 3]}),
        ("id,price,d0,d1/a,9.5,1,2/", {"ignore": "price"}, {"a": [1, 2]}),
        ("id,price,d0,d1/a,9.5,1,2/", {"tensors": "d*"}, {"a": [1, 2]}),
        ("id,price,d0,d1/a,9.5,1,2/", {"tensors": "*"}, {"a": [9.5, 1, 2]}),
        ("sku,x,y/7,1.5,2.5/", {"key": "sku"}, {7: [1.5, 2.5]}),
        ("id,word,x/7,a,1.5/", {"key": "word"}, {"a": [1.5]}),
        ("id,x/a,1.5/a,2.5/", {"ignore": "id"}, {0: [1.5], 1: [2.5]}),
        ("id,x/ a,1.5/a,2.5/", {"key_type": "str"}, {" a": [1.5], "a": [2.5]}),
        ("id,x/ a ,1.5/", {"key_type": "stripped"}, {"a": [1.5]}),
    ],
)
def test_two_readings_are_refused_until_an_option_settles_them(content, options, expected):
    (option,) = options
    with pytest.raises(ValueError, match=f"{option}="):
        pe.read(put(content))
    assert contents(pe.read("t.csv", **options)) == expected


def test_several_tables_in_columns_of_their_own():
    put("id,text_0,text_1,image_0,image_1/a,1,2,3,4/")
    found = pe.read("t.csv", {"text": "fp16", "*": "fp32"}, tensors=["text_*", "image_*"])
    assert list(found) == ["text", "image", "id"]
    assert (found["text"].format, found["image"].dequantize().tolist()) == ("fp16", [[3, 4]])


def test_a_column_that_is_not_named_like_keys_is_not_copied():
    with pytest.warns(UserWarning, match=r"give key=... one of \['text'\]"):
        assert list(pe.read(put("text,d0,d1/secret,1.5,2.5/"))) == ["vectors"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("word,d0,d1/", "a header, but no rows"),
        ("word,x,y/tea,1.5,\u22122.5/", "in column 'y' is not a number"),
        (CSV + "oat,1.5/", "line 4: it has 2 fields, not 3"),
        (CSV + "/oat,1,234.5,2/", "line 5: it has 4 fields, not 3"),
        ("tea,1.5/" + BODY, "line 1: it has 2 fields"),
        ("tea,,/" + BODY, "line 1: it is neither a header nor"),
        ("tea,(1.5),\u22122.5/" + BODY, "line 1: '(1.5)' in column '2' is not a number"),
        ("word,d0,d1/oat,?,1/" + BODY, "line 2: '?' in column 'd0'"),
        ("word,d0,d1/oat,1.5,a/tea,1.5,b/", "'a' in column 'd1'"),
        (CSV + "oat,,1/", "row 2 of column 'd0': it holds a null, or is empty"),
        (CSV + ",1,1/", "row 2 of column 'word': it is empty"),
        (CSV + "oat,nan,1/", "row 2 of matrix cannot be stored"),
        (CSV + "oat,1e39,1/", "row 2 of matrix cannot be stored"),
        ("word,0,1/tea,1.5,2.5/word,0,1/rye,10.5,20.5/", "repeats its header"),
        ("id,n,embedding/tea,3,AAAA/", "'AAAA' is not a number"),
        ("2 2/tea\t1.5\t2.5/rye\t10.5\t20.5/", "--source-format 'words'"),
        ("a,[" + "1" * 100_000 + "x/", "no rows"),
        (CSV + "Total,12,23/", "a row of totals"),
        (CSV + "oat,1,1.5", "may be truncated"),
        ("word,d0,d1/unit,m,m/" + BODY, "it may be the header, and so may line 2"),
        ("word,x,x/" + BODY, "two columns named 'x'"),
        ("word;x/tea;1,234/", "decimals or thousands"),
        ("word;x/tea;1,5/rye;2,5/oat;1.234,5/", "line 4: '1.234,5'"),
        ("tea,[1.5, 2.5, 3.5]/rye,[1.5, 2.5, 3.5]/", "'[1.5' in column '2'"),
        ("tea,[1.5 ... 2.5]/", "NumPy left values out"),
        ("tea,[1.5 2.5]/rye,[1.5]/", "it has 1 values, but row 0 has 2"),
        ("tea,[1.5 2.5]/oat,[1 2]/rye,[1.5 2/", "its bracket is not closed"),
        ('tea\t1.5/"\t2.5/rye\t3.5/"\t4.5/', "a quote that takes in whole rows"),
        (
            'word,note,d0,d1/tea,"a,1.5,2.5/rye,b",10.5,20.5/oat,c,1.5,2.5/',
            "line 2: it has a quote",
        ),
        ('word,d0,d1,note/oat,1.5,2.5,c/tea,1.5,2.5,"a/rye,10.5,20.5,b/', "line 3: it has a quote"),
        ('id,embedding,note/tea,"[1.5, 2]","a/rye,"[1.5,2]"/oat,"[1.5, 2]",c/', "line 2: it has"),
        ("name,2,0,1/tea,1.5,2.5,3.5/rye,1.5,2.5,3.5/", "give --header or --no-header"),
        ("name,0,1,2,3/tea,1,5,2,5/rye,3,5,2,5/", "give --header or --no-header"),
        ("tea,1.5;2.5;3.5/rye,1.5;2.5;3.5/", "a key and a value"),
        ("tea;[1,5 2,5]/rye;[1,5 2,5]/", "may mark decimals"),
        ('oat,[]/tea,"[1.5, 2.5]"/rye,"[1.5, 2.5]"/', "row 0"),
        ("word,d0,d1,head_id/tea,1.5,2.5,3.5/", "'head_id', which may or may not belong"),
        (CSV + '"oat,1,2/rice,3,4/', "line 4: it has 1 fields"),
        ("x" + ",1.5" * 70_000, "the limit is 65,536"),
        (CSV + "x" * (text.MAX_LINE_BYTES + 1), "line 4: it is over 4,194,304 bytes"),
    ],
    ids=lambda value: ascii(value[:40]),
)
def test_wrong_csv_files(content, message):
    line = wrong(content)
    assert line.startswith("Error: t.csv")
    assert message in line


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"[{TEA},/{RYE}]", "line 1:"),
        (f"{TEA},/{RYE}", "line 1:"),
        (f"{TEA}/" * 200 + RYE[:-4], "line 201:"),
        (f"{TEA}/" * 200 + "null", "line 201:"),
        (f"{TEA}/" * 200 + '{"id": 7, "embedding": [1, 2]}', "line 201:"),
        (f'{TEA}/{{"id": "rye"}}', "row 1 of column 'embedding': it holds a null"),
        (f'{TEA}/{{"a": {"[" * 100_000}', "line 2: it is nested over 64 deep"),
    ],
    ids=lambda value: ascii(value[-20:]),
)
def test_wrong_json_lines_files(content, message):
    assert message in wrong(content, "t.jsonl", "--key id")


def test_json_keeps_its_types():
    put('{"id": "2024-01-01", "vec": [1, 2], "tokens": [5]}/', "t.jsonl")
    assert contents(pe.read("t.jsonl")) == {"2024-01-01": [1, 2]}
    rows = [{"id": 2**63 + n, "vec": [n / 2 if n > 200 else n]} for n in range(300)]
    put("/".join(map(json.dumps, rows)), "t.jsonl")
    assert contents(pe.read("t.jsonl")) == {row["id"]: row["vec"] for row in rows}


@pytest.mark.parametrize(
    ("labels", "options"),
    [("tea/rye/", {}), ("n\tword/1\ttea/1\trye/", {}), ("a\tb/x\ttea/y\trye", {"key": "b"})],
)
def test_the_files_of_tensorboards_projector(labels, options):
    put("1.5\t2.5/10.5\t20.5/", "p/tensors.tsv")
    put(labels, "p/metadata.tsv")
    for source in "p", "p/tensors.tsv":
        assert contents(pe.read(source, **options)) == TEA_AND_RYE
    put("tea/rye/oat/", "p/metadata.tsv")
    assert "has 2 vectors, but p/metadata.tsv has 3 labels" in refusal("quantize p o --format fp32")


@pytest.mark.parametrize(
    ("suffix", "pattern"),
    [
        ("csv", "id,x/w{0},{0}.5/"),
        ("jsonl", '{{"id": "w{0}", "v": [{0}.5]}}/'),
        ("vec", "w{0} {0}.5/"),
    ],
)
def test_parts_in_the_order_of_their_numbers(suffix, pattern):
    for number in range(12):
        put(pattern.format(number), f"p/part-{number}.{suffix}")
    put("", f"p/part-12.{suffix}")
    assert list(contents(pe.read("p")).items()) == [(f"w{n}", [n + 0.5]) for n in range(12)]
    put(pattern.format(0), f"p/users.{suffix}")
    assert "not the parts of one table" in refusal("quantize p out --format fp32")


@quick
@given(
    keys=st.lists(st.text('ab ,;"\n\té', max_size=6), min_size=1, max_size=40, unique=True),
    separator=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
    size=st.integers(100, 400),
)
def test_quoted_keys_survive_any_chunks(monkeypatch, keys, separator, quoting, size):
    monkeypatch.setattr(text, "_BYTES_PER_CHUNK", size)
    values = MATRIX[: len(keys), :2].tolist()
    writer = csv.writer(file := io.StringIO(), delimiter=separator, quoting=quoting)
    writer.writerows([["id", "d0", "d1"], *([k, *v] for k, v in zip(keys, values, strict=True))])
    found = pe.read(put(file.getvalue().encode()), key_type="str")
    assert contents(found) == dict(zip(keys, values, strict=True))


@quick
@given(
    case=st.sampled_from([("t.csv", CSV), ("t.csv", "id,v/a,[1 2]/"), ("t.jsonl", f"{TEA}/{RYE}")]),
    at=st.integers(0, 45),
    cut=st.integers(0, 3),
    new=st.text('/\r\t,;" .e1[]{}#\0', max_size=3),
)
def test_any_damage_gives_a_table_or_names_the_file(case, at, cut, new):
    name, content = case
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = pe.read(put(content[:at] + new + content[at + cut :], name))
    except ValueError as error:
        assert name in str(error)
    else:
        assert len({len(each) for each in found.values()}) == 1


@quick
@given(
    rows=st.lists(
        st.lists(
            st.floats(width=32, allow_nan=False, allow_infinity=False) | st.floats(-11, 11),
            min_size=3,
            max_size=3,
        ),
        min_size=1,
    ),
    style=st.sampled_from(["{!r}", "{:.9f}", "{:+.8E}", "{:.3f}", "{:.15f}", "{:.40f}"]),
)
def test_plain_rows_are_read_as_any_others_are(rows, style):
    cells = [list(map(style.format, row)) for row in rows]
    body = "".join(f'{c},"w{n}",x,{a},{b}\r/' for n, (a, b, c) in enumerate(cells))
    expected = {f"w{n}": np.float32(list(map(float, row))).tolist() for n, row in enumerate(cells)}
    for ending in "", ",,,,/":  # which only pyarrow reads
        assert contents(pe.read(put(f"d2,id,note,d0,d1/{body}{ending}"))) == expected


def test_the_command_reads_many_chunks_as_the_function_does(monkeypatch):
    monkeypatch.setattr(text, "_BYTES_PER_CHUNK", 5003)
    np.savetxt("t.csv", MATRIX, delimiter=",")
    run("quantize t.csv out --format fp8")
    for found in pe.load("out"), pe.read(Path("t.csv"), "fp8"):
        assert_array_equal(found["vectors"].packed, pe.quantize(MATRIX, "fp8").packed)
    assert "line 301: it has 2 fields" in wrong(Path("t.csv").read_bytes() + b"1,2\n")


@pytest.mark.parametrize("row", ["id;1,5;2,5/", "oat;1,5;2,5/", "oat;15e-1;25e-1/"])
def test_a_part_of_one_row_is_not_a_header(row):
    put("tea;1,5;2,5/rye;10,5;20,5/", "parts/0.csv")
    put(row, "parts/1.csv")
    assert contents(pe.read("parts")) == TEA_AND_RYE | {row.partition(";")[0]: [1.5, 2.5]}


def test_a_column_has_the_files_decimal_comma():
    content = "word;price;d0;d1/tea;3,25;1,5;2,5/rye;4;10,5;20,5/"
    run(f"quantize {put(content)} out --format fp32 --column price")
    (items,) = pe.load("out").values()
    assert items.column("price", ["tea", "rye"]).tolist() == [3.25, 4]
    assert "price" in wrong(content + "oat;1.234;1,5;2,5/", options="--column price")


def test_row_labels_as_keys_are_pointed_out_beside_a_column_of_text():
    with pytest.warns(UserWarning, match="row labels.*title"):
        pe.read(put(",title,d0,d1/0,tea,1.5,2.5/1,rye,10.5,20.5/"))
