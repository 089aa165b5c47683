"""Text tables, parsed so that their original cells can be written out unchanged."""
