"""What runs have recorded, in memory and on disk."""
