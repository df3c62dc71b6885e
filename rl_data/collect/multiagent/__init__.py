"""Turns the reports of a multi-agent environment into each agent's transitions."""
