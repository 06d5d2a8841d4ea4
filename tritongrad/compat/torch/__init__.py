"""Torch's private APIs, and what differs between its versions."""
