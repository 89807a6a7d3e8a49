"""Pool each household's products from a table of which every rank holds a share.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/sharded_households.py purchases.csv

The file needs the columns household_id and product_id. The product vectors here are random.
A second argument is the URL at which the ranks meet, if torchrun does not start them.
"""

import sys
import tempfile

import numpy as np
import pandas as pd
import torch.distributed as dist

import pyembed as pe
from pyembed.distributed import ShardedTableBatch

dist.init_process_group("gloo", sys.argv[2] if len(sys.argv) > 2 else "env://")
rank, ranks = dist.get_rank(), dist.get_world_size()
purchases = pd.read_csv(sys.argv[1]).sort_values("household_id")
purchases["row"], products = pd.factorize(purchases["product_id"])
mine = purchases[pd.factorize(purchases["household_id"])[0] % ranks == rank]
indices, lengths = mine["row"], mine.groupby("household_id").size()

table = pe.quantize(np.random.default_rng(0).standard_normal((len(products), 64)), "int4")
with tempfile.TemporaryDirectory() as folder:  # stands for a file that all the hosts can read
    pe.save(f"{folder}/products.safetensors", {"product": table})
    lookup = ShardedTableBatch.load(f"{folder}/products.safetensors", pooling="mean")

vectors = lookup(indices, lengths=lengths)
alone = pe.TableBatch([table], pooling="mean")(indices, lengths=lengths)
sys.stdout.write(
    f"rank {rank} holds {lookup.nbytes} of {table.nbytes} bytes; {len(vectors)} households, "
    f"at most {np.abs(vectors - alone).max(initial=0):.1e} from one process's result\n"
)
dist.destroy_process_group()
