"""Give each household the mean vector of the products that it bought, on Spark.

    python examples/spark_households.py purchases.csv

The file needs the columns household_id and product_id. The product vectors here are random.
"""

import sys
import tempfile

import numpy as np
from pyspark.ml.feature import StringIndexer
from pyspark.sql import SparkSession, functions

import pyembed as pe
from pyembed.spark import with_embedding

spark = SparkSession.builder.config("spark.ui.enabled", "false").getOrCreate()
purchases = spark.read.csv(sys.argv[1], header=True)
numbering = StringIndexer(inputCol="product_id", outputCol="row").fit(purchases)
rows = functions.collect_list(functions.col("row").cast("int")).alias("products")
households = numbering.transform(purchases).groupBy("household_id").agg(rows)

with tempfile.TemporaryDirectory() as folder:
    path = f"{folder}/products.safetensors"
    vectors = np.random.default_rng(0).standard_normal((len(numbering.labels), 64))
    pe.save(path, {"product": pe.quantize(vectors, "int4")})
    spark.sparkContext.addFile(path)  # or put it at one path on every executor

    embedded = with_embedding(households, "products", path)
    embedded.orderBy("household_id").show(3, truncate=40)
    print(f"{embedded.count()} households, {len(vectors)} products")
