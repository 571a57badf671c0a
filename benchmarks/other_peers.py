"""PCA with other tools, and the floor: a lower bound that only imports, reads and writes.

python -m benchmarks.other_peers TOOL INPUT_PATH visits|labelled COMPONENT_COUNT OUTPUT_DIRECTORY
"""

import os
import sys
from pathlib import Path

import numpy as np

from benchmarks.peer import read_visit_matrix, write_scores

SPARK_CONFIG = {
    "spark.driver.memory": "12g",
    "spark.driver.maxResultSize": "0",
    "spark.ui.enabled": "false",
    "spark.driver.host": "127.0.0.1",
}
# IncrementalPCA's default batch has five rows per column, which as a dense array exceeds memory.
MAX_BATCH_ROWS = 1_000
MAX_BATCH_ENTRIES = 2**28
# The number of scores in each of the floor's Parquet files.
SHARD_ENTRIES = 2**22


def run_spark(path: str, has_label: bool, component_count: int, output_directory: Path) -> None:
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    from pyspark.ml.feature import PCA, CountVectorizer
    from pyspark.ml.functions import vector_to_array
    from pyspark.sql import SparkSession, functions

    session = SparkSession.builder.master("local[*]").config(map=SPARK_CONFIG).getOrCreate()
    fields = functions.split(functions.trim("value"), " ")
    # Spark's array positions start at 1. The length and vocabSize only have to exceed the data's.
    first_id_position = 2 if has_label else 1
    ids = functions.slice(fields, first_id_position, 10**9).alias("ids")
    id_lists = session.read.text(path).select(ids)
    vectorizer = CountVectorizer(inputCol="ids", outputCol="row", binary=True, vocabSize=10**7)
    rows = vectorizer.fit(id_lists).transform(id_lists).select("row").cache()
    model = PCA(k=component_count, inputCol="row", outputCol="scores").fit(rows)
    scores = model.transform(rows).select(vector_to_array("scores", "float32").alias("scores"))
    scores.write.parquet(f"{output_directory}-scores", compression="none")
    # This call is for summary.json. Spark returns variance fractions, which others.py rescales.
    variance_fractions = model.explainedVariance.toArray()
    write_scores(output_directory, np.zeros((1, component_count)), variance_fractions)


def run_gensim(path: str, has_label: bool, component_count: int, output_directory: Path) -> None:
    """Run LSI, an approximate SVD of the uncentered matrix."""
    from gensim.models import LsiModel
    from scipy import sparse

    matrix = read_visit_matrix(path, has_label=has_label)
    id_to_word = {index: index for index in range(matrix.shape[1])}
    projection = LsiModel(sparse.csc_matrix(matrix.T), component_count, id_to_word).projection
    scores = matrix @ projection.u[:, :component_count]
    write_scores(output_directory, scores, np.sort(scores.var(axis=0, ddof=1))[::-1])


def run_incremental_pca(
    path: str, has_label: bool, component_count: int, output_directory: Path
) -> None:
    from sklearn.decomposition import IncrementalPCA

    matrix = read_visit_matrix(path, has_label=has_label)
    batch_rows = min(MAX_BATCH_ROWS, MAX_BATCH_ENTRIES // matrix.shape[1])
    estimator = IncrementalPCA(component_count, batch_size=max(component_count, batch_rows))
    write_scores(output_directory, estimator.fit_transform(matrix), estimator.explained_variance_)


def run_gram(path: str, has_label: bool, component_count: int, output_directory: Path) -> None:
    """Compute scores from the centered Gram matrix, without the cost of the components."""
    matrix = read_visit_matrix(path, has_label=has_label)
    gram = (matrix @ matrix.T).toarray()
    gram -= gram.mean(axis=0)
    gram -= gram.mean(axis=1)[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    # `eigh` returns them in ascending order.
    eigenvalues = eigenvalues[::-1][:component_count]
    eigenvectors = eigenvectors[:, ::-1][:, :component_count]
    scores = eigenvectors * np.sqrt(eigenvalues)
    write_scores(output_directory, scores, eigenvalues / (len(gram) - 1))


def run_floor(path: str, has_label: bool, component_count: int, output_directory: Path) -> None:
    """Import Beam, read the file's bytes, and write constant scores for each line on all cores."""
    from beam_epca.beam_compat.import_filter import hide_unused_packages

    hide_unused_packages([])
    import apache_beam  # noqa: F401
    import pyarrow as pa

    from beam_epca.data.arrays import iter_slices
    from beam_epca.io.score_files import create_parquet_writer, to_list_array
    from beam_epca.runtime.parallel import parallel_map

    def write_shard(rows: slice) -> None:
        scores = np.ones((rows.stop - rows.start, component_count), np.float32)
        table = pa.table({"scores": to_list_array(scores)})
        shard_path = output_directory / f"{rows.start}.parquet"
        with create_parquet_writer(shard_path, table.schema) as writer:
            writer.write_table(table)

    output_directory.mkdir()
    row_count = Path(path).read_bytes().count(b"\n")
    parallel_map(write_shard, iter_slices(row_count, SHARD_ENTRIES // component_count))


TOOLS = {
    "floor": run_floor,
    "gram": run_gram,
    "spark": run_spark,
    "gensim": run_gensim,
    "incremental": run_incremental_pca,
}


def main() -> None:
    tool, path, reader, component_count, output_directory = sys.argv[1:]
    TOOLS[tool](path, reader == "labelled", int(component_count), Path(output_directory))


if __name__ == "__main__":
    main()
