"""How compiled code runs: programs, batches, tiles and devices. It holds no statistics."""
