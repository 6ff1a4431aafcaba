"""Methods that are in neither paper, and a user's own network. Their classes add themselves to the papers' tables."""

from ratt_captioning.methods import ratt_plus, replay, vlm  # noqa: F401
