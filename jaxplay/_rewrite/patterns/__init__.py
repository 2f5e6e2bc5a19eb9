"""Recognises, in a jaxpr, what a kernel can do as part of its own work."""
