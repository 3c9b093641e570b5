"""Runs many requests of different lengths at once, in this process."""

from fla.serving.engine import Engine
from fla.serving.params import SamplingParams
from fla.serving.request import Options, Result, Update
from fla.serving.scheduler import QueueFull
from fla.serving.speculation import Speculation
from fla.serving.stats import Stats

__all__ = ["Engine", "Options", "QueueFull", "Result", "SamplingParams", "Speculation", "Stats", "Update"]
