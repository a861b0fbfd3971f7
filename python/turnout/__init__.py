"""Trains Mixture-of-Experts language models.

`turnout.torch` has the operators for PyTorch, and `turnout.hf` the plug-in for transformers.
"""

from turnout import _core
from turnout._core import InputError
from turnout._generate import Reply, generate
from turnout._train import StepReport, TrainResult, train

__all__ = ["InputError", "Reply", "StepReport", "TrainResult", "generate", "train"]
__version__ = _core.version()
