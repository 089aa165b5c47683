"""Worked examples, and the scripts that plot the figures of the manual."""
