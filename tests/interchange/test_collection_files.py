"""Collections go in and out through the commands, `read` and `export`."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from commands import MATRIX, refusal, run, write
from numpy.testing import assert_array_equal

import pyembed as pe
from pyembed._interchange import exporting

COLUMNS = {"bias": [1.0, 0.5], "shelf": [3, -5], "in_stock": [True, False]}


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(exporting, "_VALUES_PER_STEP", 64 * 70)


def changed(keys, format="fp32"):
    """Its rows do not lie in order."""
    items = pe.Collection(64, format, columns={"id": "i2", "bias": "f4", "ok": bool})
    items.upsert(keys, MATRIX, {"id": np.arange(300) // 2, "bias": MATRIX[:, 0]})
    items.remove(keys[10:50])
    items.upsert(keys[30:70], -MATRIX[:40], {"ok": True})
    return items


def assert_same(found, items):
    keys = items.keys()
    assert (sorted(found), found.columns) == (sorted(items), items.columns)
    assert_array_equal(pe.embedding(keys, found), pe.embedding(keys, items))
    for name in items.columns:
        assert_array_equal(found.column(name, keys), items.column(name, keys))


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl", "t.parquet", "t.npz"])
def test_columns_are_kept(name):
    table = {"id": ["tea", "rye"], "vectors": [[1.5, 2.5], [10.5, 20.5]], "text": ["a", "b"]}
    pq.write_table(pa.table(table | COLUMNS), "t.parquet")
    np.savez("t.npz", **table, **COLUMNS)
    rows = (b"tea", 1, 3, b"true", b"a", 1.5, 2.5), (b"rye", 0.5, -5, b"false", b"b", 10.5, 20.5)
    line = b'{"id":"%b","bias":%r,"shelf":%d,"in_stock":%b,"text":"%b","vectors":[%r,%r]}\n'
    csv = b"".join(b"%b,%r,%d,%b,%b,%r,%r\n" % row for row in rows).replace(b"true", b"TRUE")
    write({"t.csv": b"id,bias,shelf,in_stock,text,d0,d1\n" + csv})
    write({"t.jsonl": b"".join(line % row for row in rows)})
    run(f"quantize {name} out --format fp16 --column bias --column shelf --column in_stock")
    columns = {name: np.array(values) for name, values in COLUMNS.items()}
    expected = pe.Collection.from_table(np.float32(table["vectors"]), table["id"], columns=columns)
    for found in pe.load("out"), pe.read(name, "fp16", columns=list(COLUMNS)):
        assert list(found) == ["vectors"]
        assert_same(found["vectors"], expected)
        found["vectors"].upsert("oat", [1, 2])
    command = f"quantize {name} out --format fp16 --column"
    assert "numbers or bools" in refusal(f"{command} text --ignore bias --ignore shelf")
    assert "'absent'" in refusal(f"{command} absent")
    assert "name it with --key" in refusal(f"{command} bias --ignore id --ignore shelf")


def test_a_repeated_key_keeps_the_columns_of_its_first_row():
    write({"t.csv": b"id,n,d0,d1\n7,1,1,1\n7,2,2,2\n8,3,3,3\n"})
    with pytest.warns(UserWarning, match="repeated"):
        (items,) = pe.read("t.csv", key="id", columns="n").values()
    assert items.column("n", [7, 8]).tolist() == [1, 3]


@pytest.mark.parametrize(
    "keys", [np.arange(300) * -7, [f"é{n}" for n in range(300)]], ids=["int", "str"]
)
@pytest.mark.parametrize("name", ["t.parquet", "t.npz"])
def test_a_collection_comes_back(keys, name):
    pe.save("f", {"items": (items := changed(keys, "int8"))})
    run(f"export f {name}")
    assert_same(pe.read(name, columns=list(items.columns))["embedding"], items)
    pe.export(name, items)
    assert sorted(pe.read(name)["key"]) == sorted(items)


def test_formats_without_columns_or_keys():
    items = changed([f"w{n}" for n in range(300)])
    pe.export("t.bin", items)
    table, words = pe.read("t.bin").values()
    assert_array_equal(table, pe.embedding(list(words), items))
    with pytest.raises(ValueError, match="keys=False"):
        pe.export("t.npy", items)
    pe.export("t.npy", items, keys=False)
    assert_array_equal(np.load("t.npy"), pe.embedding(items.keys(), items))
    with pytest.raises(ValueError, match="column 'key'"):
        pe.export("t.npz", pe.Collection(2, columns={"key": bool}))
    pe.export("t.parquet", pe.Collection(2, columns={"a": bool}))
    assert pq.read_table("t.parquet").shape == (0, 3)


def test_a_file_with_a_collection_is_quantised():
    items = changed(np.arange(300))
    pe.save("f", {"items": items, "batch": pe.TableBatch({"item": items})})
    for format in "int4", "items=int4":
        run(f"quantize f out --format {format}")
        found = pe.load("out")
        assert_same(found["items"], pe.quantize(items, "int4"))
        assert found["batch"].tables["item"] is found["items"]


@pytest.mark.parametrize("keys", [["7", "a", "b"], [7, -1, 2**40], [7, 1, 2**63 + 1]])
def test_inspect_and_neighbors(keys):
    items = pe.Collection(2, columns={"bias": "f4", "ok": bool}, capacity=9)
    items.upsert(keys, [[1, 0], [-1, 0], [1, 1]])
    pe.save("f", {"items": items})
    assert "items 3 2 fp32 9 1 bias: float32, ok: bool" in " ".join(run("inspect f").split())
    found = run("neighbors f 7").split()
    assert found == ["key", "cosine", str(keys[2]), "0.7071", str(keys[1]), "-1.0000"]
    assert "no vector for the key '0'" in refusal("neighbors f 0")
