"""What is tracked besides speed. Lower is better in all of them."""

import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import pyembed as pe

from ._data import make_table
from .quantize import relative_error

_SOURCES = Path(__file__).parents[2] / "pyembed/_kernels/src"
_LIBRARIES = sorted(Path(pe.__file__).parent.rglob("*.so"))


def timeraw_import() -> tuple[str, str]:
    """On top of NumPy."""
    return "import pyembed", "import numpy"


class NativeCode:
    unit = "bytes"

    def track_stripped_size(self) -> int:
        with tempfile.TemporaryDirectory() as folder:
            for number, library in enumerate(_LIBRARIES):
                subprocess.run(["strip", "-o", Path(folder, str(number)), library], check=True)
            return sum(path.stat().st_size for path in Path(folder).iterdir())


class KernelFamily:
    params = (sorted({unit.parent.name for unit in _SOURCES.glob("*/*.c")} - {"runtime"}),)
    param_names = ("family",)
    unit = "bytes"

    def track_code_size(self, family: str) -> int:
        """Over all ISAs. A static symbol is listed under its unit, and the others by their name."""
        units = {unit.name: unit.read_text() for unit in (_SOURCES / family).glob("*.c")}
        shared = re.findall(r"PE_VARIANT\((\w+)\)", "".join(units.values()))
        (library,) = (path for path in _LIBRARIES if path.match("_kernels/runtime.*"))
        symbols = subprocess.check_output(["readelf", "-sW", library], text=True)
        total, unit = 0, ""
        for size, kind, name in re.findall(r"^ *\d+: \w+ +(\w+) (\w+) .* (\S*)$", symbols, re.M):
            unit = name if kind == "FILE" else unit
            if unit in units or (name.startswith("pe_") and name.split("_", 2)[-1] in shared):
                total += int(size, 0)
        return total


class QuantizationError:
    params = ("int8", "int4", "int2"), ("minmax", "mse")
    param_names = "format", "method"
    unit = "relative error"

    def track_heavy_tailed_rows(self, format: str, method: str) -> float:
        matrix = np.random.default_rng(0).standard_t(8, (2000, 128))
        return relative_error(pe.quantize(matrix, format, method=method), matrix)


class Memory:
    """A copy of the table, of the indices or of the rows before pooling would show here."""

    def setup(self) -> None:
        rng = np.random.default_rng(0)
        self.table = make_table(rng, "int4", 1_000_000, 128)
        self.ids = rng.integers(0, len(self.table), (10_000, 1000), np.int32)

    def peakmem_embedding_bag(self) -> None:
        pe.embedding_bag(self.ids, self.table)

    def peakmem_embedding(self) -> None:
        pe.embedding(self.ids[:200], self.table, dtype="float16")

    def peakmem_quantize(self) -> None:
        pe.quantize(np.broadcast_to(np.arange(128.0), (500_000, 128)), "int4")
