"""Importing this module makes the messages of a process name flags instead of keywords.

The command passes it in Beam's `--beam_plugins` option, so that each remote worker imports it.
"""

from beam_epca.errors import SettingStyle, set_setting_style

set_setting_style(SettingStyle.FLAG)
