"""From many sweeps to one answer."""
