"""Methods beside those in the papers' texts: the RATT authors' recipe, our additions, and a user's own network."""
