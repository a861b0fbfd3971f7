"""Trains Mixture-of-Experts language models.

`turnout.torch` has the operators for PyTorch, and `turnout.hf` the plug-in for transformers.
"""

from turnout import _core
from turnout._core import InputError
from turnout._train import StepReport, TrainResult, train

__all__ = ["InputError", "StepReport", "TrainResult", "train"]
__version__ = _core.version()
