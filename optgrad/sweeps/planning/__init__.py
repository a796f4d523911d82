"""Trace, group and size a sweep for a described device."""
