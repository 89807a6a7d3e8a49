import runpy

import numpy as np
from helpers import ROOT, run_python, snippets


def test_the_readmes_snippets_run(tmp_path):
    code = [snippet for snippet in snippets("README.md") if "torch" not in snippet]
    assert code
    assert run_python("\n".join(code), cwd=tmp_path).stdout


def test_the_server_answers_while_its_products_change():
    script = ROOT / "examples/serve.py"
    output = run_python(f"""
        import runpy, sys
        sys.argv[1:] = "--seconds", "0.2"
        runpy.run_path({str(script)!r}, run_name="__main__")
        assert "torch" not in sys.modules
    """).stdout
    assert output.count("p99") == 2 and output.endswith("the best is -7\n")


def test_the_recommender_finds_the_best_candidates(capsys):
    example = runpy.run_path(str(ROOT / "examples/recommend.py"), run_name="__main__")
    assert capsys.readouterr().out.count("item") == 20
    ids, users, seen = example["item_ids"], *(t.dequantize() for t in example["towers"].values())
    best, scores = example["recommend"](example["user_ids"][3], [ids[8], 7, ids[9]], ids[:500])
    query = np.append(users[3], seen[8:10].mean(0))
    expected = example["item_vectors"][:500].dequantize() @ query + example["popularity"][:500]
    assert best.tolist() == ids[np.argsort(-expected)[:20]].tolist()
    np.testing.assert_allclose(scores, np.sort(expected)[:-21:-1], rtol=1e-5)
