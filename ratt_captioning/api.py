"""The names that a user's own strategy or decoder needs. They are offered as `ratt.NAME` and `ratt_captioning.NAME`."""

from base import UserError
from config import Method, setting
from fast import Batch, Examples
from models import Role, Weights, word_loss
from ratt_captioning.methods.networks import Captions, Network
from ratt_captioning.methods.ratt_plus import RATTPlus
from ratt_captioning.methods.replay import Replay
from ratt_captioning.settings import Config
from strategies import EWC, RATT, Head, Lesson, LwF, Source, Strategy

__all__ = [
    "Strategy", "EWC", "LwF", "RATT", "RATTPlus", "Replay",
    "Lesson", "Source", "Head", "Batch", "Examples", "Weights", "word_loss",
    "Network", "Role", "Captions",
    "Config", "Method", "setting", "UserError",
]  # fmt: skip
