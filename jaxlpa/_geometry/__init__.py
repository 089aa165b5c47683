"""Which observations meet which point."""
