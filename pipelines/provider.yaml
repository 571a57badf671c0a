# beam-epca's transforms for Beam YAML; docs/integrations.md describes them.
# With no `packages`, Beam imports them from the running Python and builds no virtualenv.
- type: python
  transforms:
    ReadRows: beam_epca.ReadRows
    ParseRows: beam_epca.ParseRows
    FitEPCA: beam_epca.transforms.methods.fit_transform_for
    SaveModel: beam_epca.SaveModel
    Project: beam_epca.adapters.beam_yaml.YamlProject
    WriteScores: beam_epca.WriteScores
