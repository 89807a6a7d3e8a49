import re
import runpy
import subprocess
import sys
import time

import numpy as np
import pytest
from helpers import ROOT, run_python, snippets


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md"])
def test_the_first_pages_need_no_extra(page, tmp_path):
    code = snippets(page)
    assert code
    assert run_python("\n".join(code), cwd=tmp_path).stdout


def test_a_server_follows_a_trainer_that_is_killed_and_started_again(tmp_path):
    def start(role, seconds):
        command = sys.executable, ROOT / "examples/serve.py", role, tmp_path, f"--seconds={seconds}"
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    def has_trained():
        return len(list(tmp_path.glob("*.changes"))) > 20

    for is_restart in False, True:
        with start("train", 600) as trainer:
            try:
                assert ("version 0" not in trainer.stdout.readline()) == is_restart
                while not has_trained() and trainer.poll() is None:
                    time.sleep(0.02)
                server = start("serve", 1.5)
                output = server.communicate()[0]
            finally:
                trainer.kill()
        assert (server.returncode, output.count("p99")) == (0, 2)
    assert int(re.search(r"(\d+)% of late answers", output)[1]) > 80


def test_the_recommender_finds_the_best_candidates(capsys):
    example = runpy.run_path(str(ROOT / "examples/recommend.py"), run_name="__main__")
    assert capsys.readouterr().out.count("item") == 20
    ids, users, seen = example["item_ids"], *(t.dequantize() for t in example["towers"].values())
    best, scores = example["recommend"](example["user_ids"][3], [ids[8], 7, ids[9]], ids[:500])
    query = np.append(users[3], seen[8:10].mean(0))
    expected = example["item_vectors"][:500].dequantize() @ query + example["popularity"][:500]
    assert best.tolist() == ids[np.argsort(-expected)[:20]].tolist()
    np.testing.assert_allclose(scores, np.sort(expected)[:-21:-1], rtol=1e-5)
