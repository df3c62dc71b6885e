"""From the reports of an environment of several agents to each agent's steps."""
