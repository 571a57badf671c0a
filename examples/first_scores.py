"""Print the first scores in an output directory: python examples/first_scores.py demo/out"""

import sys

import pyarrow.dataset as ds

MAX_ROWS = 5
MAX_SCORES = 5

output_directory = sys.argv[1]
rows = ds.dataset(f"{output_directory}/scores").head(MAX_ROWS).to_pylist()

print("\nline  label  scores")
for row in rows:
    label = row["label"] or ""
    scores = row["scores"]
    first_scores = " ".join(f"{score:7.3f}" for score in scores[:MAX_SCORES])
    print(f"{row['line']:4}  {label:>5} {first_scores} ... ({len(scores):,} in total)")
