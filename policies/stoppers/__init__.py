"""The stoppers, which decide when training ends."""
