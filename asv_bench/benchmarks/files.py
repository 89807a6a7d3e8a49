"""Saving, loading and importing."""

import tempfile
from pathlib import Path

import numpy as np
from click.testing import CliRunner

import pyembed as pe
from pyembed.cli import main


class _InAFolder:
    def make_folder(self) -> Path:
        self._folder = tempfile.TemporaryDirectory()
        return Path(self._folder.name)

    def teardown(self, *_: object) -> None:
        self._folder.cleanup()


class Tables(_InAFolder):
    """64 MB, whole and in many pieces."""

    params = ([1, 1000],)
    param_names = ("tables",)

    def setup(self, count: int) -> None:
        self.path = self.make_folder() / "tables"
        matrices = np.ones((count, 250_000 // count, 64), np.float32)
        self.tables = {str(number): matrix for number, matrix in enumerate(matrices)}
        pe.save(self.path, self.tables)

    def time_save(self, count: int) -> None:
        pe.save(self.path, self.tables)

    def time_load(self, count: int) -> None:
        pe.load(self.path)


class WordVectors(_InAFolder):
    """20,000 words of 300 values."""

    params = (["text", "binary"],)
    param_names = ("kind",)

    def setup(self, kind: str) -> None:
        folder, row = self.make_folder(), np.random.default_rng(0).standard_normal(300, np.float32)
        vector = " ".join(map("{:.5f}".format, row)).encode() if kind == "text" else row.tobytes()
        lines = (b"word%d %b\n" % (number, vector) for number in range(20_000))
        (folder / "words").write_bytes(b"20000 300\n" + b"".join(lines))
        self.command = ["quantize", str(folder / "words"), str(folder / "out"), "--format=int8"]

    def time_quantize(self, kind: str) -> None:
        if (result := CliRunner().invoke(main, self.command)).exit_code:
            raise NotImplementedError(result.output)  # asv's way to skip an older commit
