--- # Without this marker, Beam strips leading comments, which shifts the line numbers in its errors.
# Fits a model to `input`, and writes `output`/model and `output`/scores:
#
# python -m apache_beam.yaml.main --yaml_pipeline_file=pipelines/fit.yaml \
#   --jinja_variables='{"input": "visits.txt", "output": "out"}'
pipeline:
  transforms:
    - type: ReadRows
      config:
        paths: {{ input | tojson }}
    - type: FitEPCA
      input: ReadRows
      config:
        components: {{ components | default(16) }}
    - type: SaveModel
      input: FitEPCA
      config:
        path: {{ (output ~ "/model") | tojson }}
    - type: Project
      input: {rows: ReadRows, model: FitEPCA}
    - type: WriteScores
      input: Project
      config:
        folder: {{ (output ~ "/scores") | tojson }}

providers:
  - include: provider.yaml

options:
  # Beam's default runner would first download Prism.
  runner: {{ runner | default("FnApiRunner") }}
