"""Messages, records and their encoding. Nothing here does I/O."""
