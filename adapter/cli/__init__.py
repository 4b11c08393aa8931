"""The dsv41-moe command."""
