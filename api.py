"""The names that a user's own strategy or decoder needs. They are offered as `ratt.NAME` and `ratt_captioning.NAME`."""

from batches import Batch, Examples
from beyond import RATTPlus, Replay
from config import Config, Method, setting
from files import UserError
from models import Role, Weights, word_loss
from networks import Network, Tags
from strategies import EWC, RATT, Head, Lesson, LwF, Source, Strategy

__all__ = [
    "Strategy", "EWC", "LwF", "RATT", "RATTPlus", "Replay",
    "Lesson", "Source", "Head", "Batch", "Examples", "Weights", "word_loss",
    "Network", "Role", "Tags",
    "Config", "Method", "setting", "UserError",
]  # fmt: skip
