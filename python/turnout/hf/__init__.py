"""Importing this lets transformers' models take `experts_implementation="turnout"`."""

from turnout.hf import _peft, _plugin
from turnout.hf._offload import load_offloaded

__all__ = ["load_offloaded"]

_plugin.register()
_peft.register()
