"""The on-device format, as pure functions of bytes. docs/format.md describes every field."""
