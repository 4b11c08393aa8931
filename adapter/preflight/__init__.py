"""The work of the commands that come before a deploy: check, pin and plan."""
