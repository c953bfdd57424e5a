"""From an example to token ids, and the positions that were chosen among them."""
