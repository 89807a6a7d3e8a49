"""Runs the `pyembed` command in this process."""

import json
from pathlib import Path

import numpy as np
from click.testing import CliRunner
from safetensors.numpy import save_file

from pyembed.cli import main

MATRIX = np.random.default_rng(0).standard_normal((300, 64), "f4")
TEA_AND_RYE = {"tea": [1.5, 2.5], "rye": [10.5, 20.5]}


def contents(loaded):
    """From each key, or else each row's number, to its vector."""
    table, *others = loaded.values()
    (keys,) = others or [range(len(table))]
    return dict(zip(keys, table.dequantize().tolist(), strict=True))


def run(command, fails=False):
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert bool(result.exit_code) == fails, result.output
    return result.output


def files_here():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def refusal(command):
    """The one line with which the command fails, having changed no file."""
    before = files_here()
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.exit_code, result.output
    assert files_here() == before
    (line,) = result.output.splitlines()
    assert line.isprintable()
    assert not result.stdout
    return line


def write(files):
    """From each path to its bytes, its tensors, or what to store as JSON."""
    for name, content in files.items():
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif name.endswith(".json"):
            path.write_text(json.dumps(content))
        else:
            save_file({key: np.array(each, order="C") for key, each in content.items()}, path)


def write_shards(folder, **shards):
    weight_map = {name: f"{shard}.safetensors" for shard in shards for name in shards[shard]}
    write({f"{folder}/{shard}.safetensors": tensors for shard, tensors in shards.items()})
    write({f"{folder}/model.safetensors.index.json": {"weight_map": weight_map}})
