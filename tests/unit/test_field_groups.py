"""The field groups that settings classes and transforms inherit."""

import re
from dataclasses import fields, is_dataclass

from beam_epca import field_groups
from beam_epca.settings import FitSettings


def test_every_field_is_documented():
    groups = [value for value in vars(field_groups).values() if is_dataclass(value)]
    documented_names = set()
    for group in groups:
        documented_names.update(re.findall(r"(?m)^ +(\w+): ", group.__doc__))
    field_names = {field.name for group in groups for field in fields(group)}
    assert "components" in field_names
    assert documented_names == field_names


def test_extract_settings_uses_defaults_for_missing_fields():
    source = field_groups.ComponentFields(components=3)
    assert field_groups.extract_settings(source, FitSettings) == FitSettings(components=3)
