"""The names that a user's own strategy or decoder needs. They are offered as `ratt.NAME` and `ratt_captioning.NAME`."""

from config import Config
from models import word_loss
from ratt_captioning.declaring import Method, setting
from ratt_captioning.errors import UserError
from ratt_captioning.fast.batches import Batch, Examples
from ratt_captioning.fast.decoder import Role, Weights
from ratt_captioning.hooks import Head, Lesson, Source, Strategy
from ratt_captioning.methods.networks import Captions, Network
from ratt_captioning.methods.ratt_plus import RATTPlus
from ratt_captioning.methods.replay import Replay
from strategies import EWC, RATT, LwF

__all__ = [
    "Strategy", "EWC", "LwF", "RATT", "RATTPlus", "Replay",
    "Lesson", "Source", "Head", "Batch", "Examples", "Weights", "word_loss",
    "Network", "Role", "Captions",
    "Config", "Method", "setting", "UserError",
]  # fmt: skip
