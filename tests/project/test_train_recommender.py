import re
import sys

from helpers import ROOT, run

import pyembed as pe

EXAMPLE = sys.executable, ROOT / "examples/train_recommender.py"


def test_it_beats_popularity_on_its_own_data():
    model, popular = map(float, re.findall(r"recall@20 of .*: (.*)", run(*EXAMPLE).stdout))
    assert model > 1.5 * popular > 0


def test_it_reads_a_file_and_keeps_the_model(tmp_path):
    lines = ["\ufeffproduct_id,household_id", *(f'"p,{n % 7}",h{n // 3}' for n in range(40))]
    (tmp_path / "bought.csv").write_text("\r\n".join(lines), "utf-8")
    done = run(*EXAMPLE, "bought.csv", "--output=model", cwd=tmp_path)
    assert "recall@20 of the model: 1.0000" in done.stdout
    assert pe.load(tmp_path / "model")["product_vectors"].shape == (7, 64)
    (tmp_path / "other.csv").write_text("household_id,item\n1,2\n")
    assert "no column product_id" in run(*EXAMPLE, "other.csv", cwd=tmp_path, check=False).stderr
