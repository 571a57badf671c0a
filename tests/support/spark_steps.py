"""The Spark side of a round trip, as a script for an environment that has only PySpark.

`write` stores the rows in rows.json as Spark does. `join` loads the scores of each job, joins them
to the user table, and writes the result to joined.json.
"""

import json
import sys
from pathlib import Path

from pyspark.ml.linalg import Vectors, VectorUDT
from pyspark.sql import SparkSession, functions, types

USER_SCHEMA = types.StructType(
    [
        types.StructField("user", types.LongType()),
        types.StructField("digest", types.BinaryType()),
        types.StructField("features", VectorUDT()),
        types.StructField("visits", types.MapType(types.StringType(), types.DoubleType())),
    ]
)


def write_inputs(spark):
    records = []
    for user, values in json.loads(Path("rows.json").read_text()):
        entries = {index: value for index, value in enumerate(values) if value}
        vector = Vectors.sparse(len(values), entries) if user % 2 else Vectors.dense(values)
        visits = {str(index + 1): value for index, value in entries.items()}
        records.append((user, bytearray(user.to_bytes(8)), vector, visits))
    users = spark.createDataFrame(records, USER_SCHEMA)
    users.write.parquet("users")
    events = users.select("user", "digest", functions.explode("visits").alias("item", "rating"))
    events.write.partitionBy("item").parquet("events")
    events.write.json("events-json")


def join_scores(spark):
    users = spark.read.parquet("users").withColumn("expected_user", functions.col("user"))
    joined = {}
    for directory in Path().glob("out-*"):
        scores = spark.read.parquet(str(directory / "scores"))
        key = scores.columns[-1]
        rows = scores.join(users, key).select("expected_user", "scores").collect()
        joined[directory.name] = {"key_type": dict(scores.dtypes)[key], "rows": rows}
    Path("joined.json").write_text(json.dumps(joined))


if __name__ == "__main__":
    builder = SparkSession.builder.master("local[2]")
    builder.config("spark.ui.enabled", "false").config("spark.driver.host", "127.0.0.1")
    builder.config("spark.sql.shuffle.partitions", "2")
    {"write": write_inputs, "join": join_scores}[sys.argv[1]](builder.getOrCreate())
