"""Environments to steps."""
