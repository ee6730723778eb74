"""Devices, checkpoints and the loop that every trained stage shares."""
