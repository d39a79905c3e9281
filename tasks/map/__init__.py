"""The map stage: which workers take part, which nodes each owns, and how rows travel. See `stage.place`."""
