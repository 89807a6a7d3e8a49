"""`pyembed quantize --index`, and `pyembed neighbors` on what it stores."""

import numpy as np
import pytest
from commands import refusal, run
from index_reference import embeddings, graph_of

import pyembed as pe


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_neighbors_searches_the_index_that_quantize_stores(rng, monkeypatch):
    def top_k(self, *arguments, **options):
        recalls.append(options["recall"])
        return original(self, *arguments, **options)

    pe.save("in", {"w": embeddings(rng, 500), "keys": pe.Vocabulary(np.arange(400) + 1000)})
    run("quantize in plain --format int8")
    run("quantize in out --format int8 --index l2")
    loaded, original, recalls = pe.load("out"), pe.Index.top_k, []
    assert loaded["w.index"].items is loaded["w"] and loaded["w"].format == "int8"
    monkeypatch.setattr(pe.Index, "top_k", top_k)
    assert run("neighbors out 1007") == run("neighbors plain 1007 --metric l2")
    assert run("neighbors out 1007 --metric cosine") == run("neighbors plain 1007")
    run("neighbors out 1007 --recall 0.5")
    assert recalls == [0.95, 0.5]


def test_an_index_is_built_again_for_rows_in_another_format(rng):
    items = pe.Collection.from_table(embeddings(rng, 300), np.arange(300) * 2)
    pe.save("in", {"items": items, "near": pe.Index(items, "cosine", queries=embeddings(rng, 9))})
    run("quantize in out --format int2 --index dot")
    loaded = pe.load("out")
    assert loaded["near"].items is loaded["items.index"].items is loaded["items"]
    fresh = pe.Index(loaded["items"], "cosine")
    assert np.array_equal(graph_of(loaded["near"]).records, graph_of(fresh).records)


def test_a_name_that_is_taken(rng):
    pe.save("in", {"w": embeddings(rng, 5), "w.index": np.arange(3)})
    assert "needs the name 'w.index'" in refusal("quantize in out --format int8 --index dot")
