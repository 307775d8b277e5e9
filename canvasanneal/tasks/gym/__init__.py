"""The generated tasks of reasoning-gym, an optional extra."""
