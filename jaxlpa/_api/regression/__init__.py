"""The wrappers of `regress` and `arli`."""
