"""Back ends, native libraries and sessions."""
